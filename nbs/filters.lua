-- README.md is written from index.ipynb but lies one folder up, so its links to notebooks need that folder.
function Link(link)
  if quarto.doc.is_format("gfm") and link.target:match("%.ipynb") then
    link.target = "nbs/" .. link.target
    return link
  end
end

-- show_doc runs a module's cells in a notebook, so its signatures name the module's own classes `__main__.Name`.
function CodeBlock(block)
  block.text = block.text:gsub("__main__%.", "")
  return block
end
