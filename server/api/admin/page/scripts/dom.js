// Changing the document without disturbing the reader.

const $ = (id) => document.getElementById(id);

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

// Writing the same text again would clear a selection, and have a screen reader repeat it.
function write(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

// Keeps the children that stay, and with them the focus.
function syncChildren(parent, items, idOf, create, update) {
  const old = new Map([...parent.children].map((child) => [child.dataset.id, child]));
  const ids = new Set(items.map(idOf));
  for (const [id, child] of old) if (!ids.has(id)) child.remove();
  items.forEach((item, index) => {
    const child = old.get(idOf(item)) ?? create();
    child.dataset.id = idOf(item);
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
    update(child, item);
  });
}

// The second click of a double click would undo the first, or repeat it.
document.addEventListener("click", (event) => {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}, { capture: true });
