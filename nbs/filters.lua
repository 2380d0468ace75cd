-- README.md is written from index.ipynb but lies one folder up, so its links to notebooks need that folder.
function Link(link)
  if quarto.doc.is_format("gfm") and link.target:match("%.ipynb") then
    link.target = "nbs/" .. link.target
    return link
  end
end

-- show_doc writes every signature as a function's, and names a module's own classes `__main__.Name`.
local function signature(block)
  local text = block.text:gsub("__main__%.", "")
  if text:match("^%s*def _?%u") then
    text = text:gsub("def ", "class ", 1):gsub("%)%->None:", "):")
  end
  block.text = text
  block.classes:insert("signature")
  return block
end

local function contains(div, class)
  local found = false
  div:walk({ CodeBlock = function(block) found = found or block.classes:includes(class) end })
  return found
end

function Div(div)
  if div.classes:includes("cell") and not contains(div, "cell-code") then
    return div:walk({ CodeBlock = signature })
  end
end
