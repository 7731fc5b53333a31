// DOM construction. Text enters the page only through `createElement`, as text nodes and never as markup.

export const getElement = (id) => document.getElementById(id);

// Create an element from a selector such as "div.tile.card". Nested arrays of children are flattened, and falsy
// children other than 0 are skipped.
export function createElement(selector, properties, ...children) {
  const [tag, ...classNames] = selector.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  element.classList.add(...classNames);
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

// Replace the children of `parent` only if they differ, so that a selection or the focus survives a refresh.
export function updateChildren(parent, ...children) {
  const replacement = createElement("div", {}, children);
  if (replacement.innerHTML !== parent.innerHTML) parent.replaceChildren(...replacement.childNodes);
}
