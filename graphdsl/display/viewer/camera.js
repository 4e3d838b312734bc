// Pans and zooms a drawing within its window.

const SMALLEST = 0.02;
const LARGEST = 4;
const MARGIN = 12;

class Camera {
  /** The wheel zooms only while `hasWheel()`, so that it can still scroll a notebook. */
  constructor(window, drawing, hasWheel) {
    Object.assign(this, { window, drawing, x: 0, y: 0, scale: 1 });
    window.addEventListener("pointerdown", (event) => this.#drag(event));
    const zoom = (event) => {
      if (!event.ctrlKey && !hasWheel()) return;
      event.preventDefault();
      const pixels = event.deltaY * (event.deltaMode ? 20 : 1);
      // A pinch on a touchpad arrives as small steps of the wheel, with the control key.
      const steps = Math.max(-150, Math.min(150, pixels * (event.ctrlKey ? 5 : 1)));
      this.zoom(2 ** (-steps / 400), event.clientX, event.clientY);
    };
    window.addEventListener("wheel", zoom, { passive: false });
  }

  pan(across, down) {
    this.x += across;
    this.y += down;
    this.drawing.setAttribute("transform", `translate(${this.x} ${this.y}) scale(${this.scale})`);
  }

  /** Zoom about a point of the screen, or else about the window's middle. */
  zoom(factor, x, y) {
    const { left, top, width, height } = this.window.getBoundingClientRect();
    const scale = Math.max(SMALLEST, Math.min(LARGEST, this.scale * factor));
    const change = 1 - scale / this.scale;
    this.scale = scale;
    this.pan(
      ((x === undefined ? width / 2 : x - left) - this.x) * change,
      ((y === undefined ? height / 2 : y - top) - this.y) * change,
    );
  }

  /** Show all of a drawing of this size, at no more than its natural size. */
  fit({ width, height }) {
    const room = this.window.getBoundingClientRect();
    const scales = [(room.width - MARGIN) / width, (room.height - MARGIN) / height];
    this.scale = Math.max(SMALLEST, Math.min(1, ...scales));
    this.x = (room.width - width * this.scale) / 2;
    this.y = (room.height - height * this.scale) / 2;
    this.pan(0, 0);
  }

  /** Bring an element to the middle at a legible size, or its top into view if it is too tall. */
  centre(element) {
    this.zoom(Math.max(1, 0.9 / this.scale));
    const room = this.window.getBoundingClientRect();
    const box = element.getBoundingClientRect();
    this.pan(
      room.left + (room.width - box.width) / 2 - box.left,
      room.top + Math.max(MARGIN, (room.height - box.height) / 2) - box.top,
    );
  }

  #drag(start) {
    if (start.button !== 0) return;
    let last = start;
    const move = (event) => {
      const [across, down] = [event.clientX - last.clientX, event.clientY - last.clientY];
      if (event.pointerId !== start.pointerId) return;
      if (last === start && Math.hypot(across, down) < 4) return;
      // Once the window has the pointer, the click that ends the drag reaches no box.
      this.window.setPointerCapture(event.pointerId);
      this.pan(across, down);
      last = event;
    };
    const dragging = new AbortController();
    const { signal } = dragging;
    document.addEventListener("pointermove", move, { signal });
    for (const end of ["pointerup", "pointercancel"]) {
      document.addEventListener(end, () => dragging.abort(), { signal });
    }
  }
}
