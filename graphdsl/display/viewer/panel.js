// Writes the side panel: the details of a node, or what a search found.

const MOST_LINKS = 100;

/** `viewer` gives the tree, each kernel's text, and a way to go to a node. */
function describeNode(node, viewer) {
  const facts = node.facts.map(([key, value]) => [html("dt", {}, key), html("dd", {}, value)]);
  const parts = [
    html("h3", {}, node.name),
    html("p", { class: "muted" }, node.kind),
    html("dl", {}, facts.flat()),
  ];
  if (node.location) {
    parts.push(html("h4", {}, node.location), node.code && html("pre", {}, node.code));
    parts.push(...node.kernels.map((kernel) => describeKernel(kernel, viewer)));
    if (viewer.tree.hasKernels && !node.kernels.length) {
      const why = "It is done when weights are bound, repeats another, or moves no data.";
      parts.push(html("h4", {}, "In no kernel"), html("p", { class: "muted" }, why));
    }
  }
  parts.push(links("Reads", node.reads, viewer), links("Read by", node.readers, viewer));
  if (node === viewer.tree.root) {
    const hint = "Click a group to open it, and an operator for its details. Drag to pan.";
    parts.push(html("p", { class: "muted" }, hint));
  }
  return html("div", {}, parts.flat());
}

function describeKernel(kernel, viewer) {
  const title = html("h4", {}, [kernel.name, kernel.time].filter(Boolean).join(", "));
  const code = html("pre", { class: "source" }, "Waiting for Python…");
  const toggle = async () => {
    code.textContent = await viewer.sourceOf(kernel.id);
  };
  const section = html(
    "section",
    { class: "kernel" },
    title,
    links("", kernel.operators, viewer),
    html("details", { toggle }, html("summary", {}, "The kernel's text"), code),
  );
  section.style.borderColor = kernel.colour;
  return section;
}

function describeMatches(found, viewer) {
  const title = `${found.length.toLocaleString("en")} ${found.length === 1 ? "match" : "matches"}`;
  return html("div", { class: "matches" }, html("h3", {}, title), links("", found, viewer));
}

function links(title, nodes, viewer) {
  if (!nodes.length) return [];
  const items = nodes.slice(0, MOST_LINKS).map((node) => {
    return html(
      "li",
      {},
      button(node.name, () => viewer.goTo(node)),
    );
  });
  const rest = nodes.length - items.length;
  const more = rest > 0 && html("li", { class: "muted" }, `and ${rest.toLocaleString("en")} more`);
  return [title && html("h4", {}, title), html("ul", {}, items, more)];
}
