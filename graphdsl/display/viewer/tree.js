// The scene's nodes, linked to one another, and which of them are open.

class Tree {
  constructor(scene) {
    const nodes = scene.nodes.map((node, id) => ({ ...node, id, readers: [], block: 0 }));
    const find = (ids = []) => ids.map((id) => nodes[id]);
    const kernels = scene.kernels.map((kernel, id) => ({ ...kernel, id, operators: [] }));
    for (const node of nodes) {
      node.isGroup = Boolean(node.parts);
      node.isRepeat = node.isGroup && !node.level;
      node.parts = find(node.parts);
      node.reads = find(node.reads);
      node.kernels = (node.kernels ?? []).map((id) => kernels[id]);
      node.parts.forEach((part, place) => {
        Object.assign(part, { parent: node, place, label: node.labels[place] });
      });
      for (const source of node.reads) source.readers.push(node);
      for (const kernel of node.kernels) kernel.operators.push(node);
    }
    for (const node of find(scene.open)) node.isOpen = true;
    this.nodes = nodes;
    this.root = nodes[0];
    this.hasKernels = kernels.length > 0;
  }

  /** Open whatever hides a node, and turn each repeat around it to its block. */
  reveal(node) {
    for (let inner = node; inner.parent; inner = inner.parent) {
      inner.parent.isOpen = true;
      if (inner.parent.isRepeat) inner.parent.block = inner.place;
    }
  }

  closeAll() {
    for (const node of this.nodes) node.isOpen = false;
  }

  /** Return the scopes and cards that have every word of a query, with exact names first. */
  search(query) {
    const wanted = query.trim().toLowerCase();
    const words = loosely(wanted).split(/\s+/);
    const found = this.nodes.filter((node) => {
      const kernels = node.kernels.map((kernel) => kernel.name);
      node.words ??= loosely([node.name, node.path, node.kind, ...kernels].join(" "));
      return (node.isScope || !node.isGroup) && words.every((word) => node.words.includes(word));
    });
    const isExact = (node) => node.name.toLowerCase() === wanted;
    return found.sort((a, b) => isExact(b) - isExact(a));
  }
}

/** Drop case and underscores, so that "Softmax" finds `activation_soft_max`. */
function loosely(words) {
  return words.toLowerCase().replaceAll("_", "");
}

/** Return the node whose box stands for this one. A repeat's blocks all share the repeat's. */
function boxOf(node) {
  return node.parent?.isRepeat ? node.parent : node;
}

/** Return the group whose parts an open group shows. */
function contentsOf(group) {
  return group.isRepeat ? group.parts[group.block] : group;
}
