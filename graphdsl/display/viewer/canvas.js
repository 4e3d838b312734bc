// Draws the open part of the tree. Python has laid out each level with all its groups closed, so
// opening one only stretches that layout: the rest moves right and down to make room for a frame.

const HEADER = 22;
const CHARACTER = 7.3;

/** Return a group's level as an element, with its width and height. */
function drawLevel(group, nodes) {
  const { width, height, boxes, arrows } = group.level;
  const drawn = boxes.map((box) => {
    const node = nodes[box.node];
    return node?.isOpen ? drawFrame(node, box, nodes) : drawClosed(node, box);
  });
  const across = stretch(boxes, drawn, "x", "width");
  const down = stretch(boxes, drawn, "y", "height");
  const moveX = (x) => x + across.before(x) + across.at(x) / 2;
  const moveY = (y) => y + down.before(y);

  const element = svg("g");
  for (const [source, markup] of arrows) {
    const arrow = svg("g", { class: "arrow" });
    // An arrow's first point is the bottom of its source, which may have grown less than its row.
    let start = moveY(boxes[source].y) + drawn[source].height;
    arrow.innerHTML = markup.replace(/(-?\d+),(-?\d+)/g, (_, x, y) => {
      const point = `${moveX(Number(x))},${start ?? moveY(Number(y))}`;
      start = undefined;
      return point;
    });
    element.append(arrow);
  }
  boxes.forEach((box, place) => {
    const left = moveX(box.x) - drawn[place].width / 2;
    drawn[place].element.setAttribute("transform", `translate(${left} ${moveY(box.y)})`);
    element.append(drawn[place].element);
  });
  return {
    element,
    width: width + across.before(Infinity),
    height: height + down.before(Infinity),
  };
}

/** Find how much each column or row of boxes grows. Boxes in line with one another share room. */
function stretch(boxes, drawn, axis, side) {
  const growth = new Map();
  boxes.forEach((box, place) => {
    const extra = drawn[place][side] - box[side];
    growth.set(box[axis], Math.max(growth.get(box[axis]) ?? 0, extra));
  });
  return {
    at: (line) => growth.get(line) ?? 0,
    before: (line) => [...growth].reduce((sum, [at, extra]) => sum + (at < line ? extra : 0), 0),
  };
}

function drawClosed(node, { width, height, markup }) {
  const element = node ? nodeElement(node) : svg("g");
  element.innerHTML = markup;
  if (node?.share) {
    const length = node.share * (width - 12);
    element.append(svg("rect", { class: "share", x: 6, y: height - 4, width: length, height: 3 }));
  }
  return { element, width, height };
}

function drawFrame(node, box, nodes) {
  const contents = contentsOf(node);
  const level = drawLevel(contents, nodes);
  const label = node.isRepeat ? contents.label : node.label;
  const count = node.isRepeat ? `${node.block + 1} of ${node.parts.length}` : "";
  const width = Math.max(box.width, level.width, CHARACTER * (label + count).length + 110);
  const height = HEADER + level.height;
  level.element.setAttribute("transform", `translate(${(width - level.width) / 2} ${HEADER})`);

  const element = nodeElement(node);
  element.append(
    svg("rect", { class: "frame", width, height, rx: 6 }),
    svg("rect", { class: "header", width, height: HEADER, rx: 6 }),
    svg("text", { class: "label", x: 12, y: 15 }, `▾ ${label}`),
    level.element,
  );
  if (node.isRepeat) {
    const left = width - 54 - CHARACTER * count.length;
    element.append(
      drawStep(-1, "‹", left),
      svg("text", { class: "label", x: left + 27, y: 15 }, count),
      drawStep(1, "›", width - 22),
    );
  }
  return { element, width, height };
}

/** Draw a button that turns a repeat to another block. */
function drawStep(step, label, x) {
  return svg(
    "g",
    { class: "step", "data-step": step, transform: `translate(${x} 0)` },
    svg("rect", { width: 22, height: HEADER, rx: 6 }),
    svg("text", { x: 11, y: 16, "text-anchor": "middle" }, label),
  );
}

function nodeElement(node) {
  const element = svg("g", { class: "node", "data-node": node.id, "aria-label": node.name });
  if (node.isGroup) element.setAttribute("aria-expanded", Boolean(node.isOpen));
  return filled(element, { role: "treeitem", tabindex: 0 }, []);
}
