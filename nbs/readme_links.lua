-- README.md is written from index.ipynb but lies one folder up, so its links to notebooks need that folder.
function Link(link)
  if quarto.doc.is_format("gfm") and link.target:match("%.ipynb") then
    link.target = "nbs/" .. link.target
    return link
  end
end
