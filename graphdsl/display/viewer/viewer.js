// The view: a toolbar, the drawing and the side panel, and what clicks and keys do to them.

class Viewer {
  /** `sourceOf` takes a kernel's position in the scene, and promises its text. */
  constructor(parent, scene, sourceOf, { fillsPage = false } = {}) {
    this.tree = new Tree(scene);
    this.sourceOf = sourceOf;
    this.matches = [];
    this.drawing = svg("g");
    this.panel = html("aside");
    const events = { click: (event) => this.#click(event), keydown: (event) => this.#key(event) };
    const window = svg("svg", { role: "tree", tabindex: 0, ...events }, this.drawing);
    // The attribute keeps JupyterLab's shortcuts off our keys, and the classes MathJax off names.
    const element = html(
      "div",
      { class: "graphdsl-view tex2jax_ignore mathjax_ignore", "data-lm-suppress-shortcuts": true },
      this.#toolbar(),
      html("div", { class: "window" }, window),
      this.panel,
    );
    parent.append(element);
    this.camera = new Camera(
      window,
      this.drawing,
      () => fillsPage || element.matches(":focus-within"),
    );
    this.#draw();
    this.pick(this.tree.root);

    // A widget is made before it is on the page, and until then has no size to fit.
    let width = 0;
    const observer = new ResizeObserver(([{ contentRect }]) => {
      if (!contentRect.width) return;
      if (width) this.camera.pan((contentRect.width - width) / 2, 0);
      else this.camera.fit(this.size);
      width = contentRect.width;
    });
    observer.observe(window.parentElement);
  }

  pick(node) {
    this.picked = node;
    this.panel.replaceChildren(describeNode(node, this));
    this.panel.scrollTop = 0;
    this.#mark();
  }

  goTo(node) {
    this.tree.reveal(node);
    this.#draw();
    this.pick(node);
    this.camera.centre(this.#elementOf(node));
  }

  #toolbar() {
    const search = html("input", {
      type: "search",
      placeholder: "Search names, operators and kernels",
      "aria-label": "Search",
      input: () => this.#search(search.value),
      keydown: (event) => event.key === "Enter" && this.#nextMatch(event.shiftKey ? -1 : 1),
    });
    const closeAll = () => {
      this.tree.closeAll();
      this.#draw();
      this.camera.fit(this.size);
    };
    return html(
      "nav",
      {},
      search,
      button("−", () => this.camera.zoom(0.8), { "aria-label": "Zoom out" }),
      button("+", () => this.camera.zoom(1.25), { "aria-label": "Zoom in" }),
      button("Fit", () => this.camera.fit(this.size)),
      button("Close all", closeAll),
    );
  }

  #search(query) {
    this.matches = query.trim() ? this.tree.search(query) : [];
    this.pick(this.tree.root);
    if (query.trim()) this.panel.replaceChildren(describeMatches(this.matches, this));
  }

  #nextMatch(step) {
    const place = this.matches.indexOf(this.picked);
    const next = this.matches.at((Math.max(place, step > 0 ? -1 : 0) + step) % this.matches.length);
    if (next) this.goTo(next);
  }

  #click({ target }) {
    const node = this.tree.nodes[target.closest("[data-node]")?.dataset.node];
    const step = Number(target.closest("[data-step]")?.dataset.step ?? 0);
    if (step) {
      const count = node.parts.length;
      this.#change(node, () => this.#turn(node, (node.block + step + count) % count));
    } else if (node?.isGroup && !target.matches(".frame")) {
      this.#change(node, () => (node.isOpen = !node.isOpen));
    }
    if (node) this.pick(node.isOpen ? contentsOf(node) : node);
  }

  #key(event) {
    const moves = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };
    if (event.key in moves) this.camera.pan(...moves[event.key].map((x) => 60 * x));
    else if (event.key === "Enter" || event.key === " ") this.#click(event);
    else if (event.key === "Escape") this.pick(this.tree.root);
    else return;
    event.preventDefault();
  }

  /** Turn a repeat to another block, with the same groups open in it as in the one before. */
  #turn(repeat, block) {
    const copy = (from, to) => {
      Object.assign(to, { isOpen: from.isOpen, block: from.block });
      from.parts.forEach((part, place) => copy(part, to.parts[place]));
    };
    copy(contentsOf(repeat), repeat.parts[block]);
    repeat.block = block;
  }

  /** Make a change to a group and draw again, keeping the middle of its top where it was. */
  #change(node, change) {
    const outline = () => this.#elementOf(node).firstElementChild.getBoundingClientRect();
    const before = outline();
    change();
    this.#draw();
    const after = outline();
    const across = (before.left + before.right - after.left - after.right) / 2;
    this.camera.pan(across, before.top - after.top);
    this.#elementOf(node).focus({ preventScroll: true });
  }

  #draw() {
    const { element, ...size } = drawLevel(this.tree.root, this.tree.nodes);
    this.drawing.replaceChildren(element);
    this.size = size;
    this.#mark();
  }

  /** Outline the picked node, the others in its kernels, and each box that is or hides a match. */
  #mark() {
    const fused = new Set(this.picked?.kernels.flatMap((kernel) => kernel.operators));
    const matches = new Set(this.matches.map(boxOf));
    const holders = new Set();
    for (let node of this.matches) while ((node = node.parent)) holders.add(node);
    for (const element of this.drawing.querySelectorAll("[data-node]")) {
      const node = this.tree.nodes[element.dataset.node];
      element.classList.toggle("picked", this.picked !== undefined && node === boxOf(this.picked));
      element.classList.toggle("fused", fused.has(node));
      element.classList.toggle("match", matches.has(node) || (holders.has(node) && !node.isOpen));
    }
  }

  #elementOf(node) {
    return this.drawing.querySelector(`[data-node="${boxOf(node).id}"]`);
  }
}
