// Draw one plane in its true proportions, and follow the mouse, the fingers and the keys in it.

import { Slices, clearedPen, largestFirst, outlines, paintFill, paintGreys } from "./review_slices.js";

const MARGIN = 18; // pixels around the picture, for the side markers
const FILL_OPACITY = 0.25;
const WHEEL_NOTCH = 40; // A touchpad sends many small steps, which add up to this for a slice.
const TAP_PIXELS = 8;

/** `viewer` has the state that the planes share: the scan, the mask, the crosshair's voxel, the window and the zoom. */
export class Plane {
  slice = null;
  #greys = document.createElement("canvas");
  #fill = document.createElement("canvas");
  #painted = {};
  #isDue = false;

  constructor(name, viewer) {
    const { scan } = viewer;
    Object.assign(this, { name, viewer, element: document.getElementById(name) }, scan.planes[name]);
    this.canvas = this.element.querySelector("canvas");
    this.slider = this.element.querySelector("input");
    this.slider.max = this.count = scan.shape[this.axes[0]];
    for (const [edge, side] of Object.entries(this.sides)) {
      this.element.querySelector(`.${edge}`).textContent = scan.has_orientation ? side : `${side}?`;
    }
    const show = (slice) => {
      this.slice = slice;
      this.#drawSoon();
    };
    this.slices = new Slices(scan, name, show, viewer.onError);
    new ResizeObserver(() => this.#drawSoon()).observe(this.canvas);
    this.slider.addEventListener("input", () => viewer.moveTo({ [this.axes[0]]: this.slider.value - 1 }));
    this.slider.addEventListener("keydown", (event) => {
      const pages = { PageUp: 10, PageDown: -10 }[event.key];
      if (pages) (event.preventDefault(), this.scroll(pages));
    });
    this.#followWheel();
    this.#followPointers();
  }

  scroll(slices) {
    this.viewer.moveTo({ [this.axes[0]]: this.viewer.voxel[this.axes[0]] + slices });
  }

  /** Catch up with the viewer's state. */
  update() {
    const { view, channel, voxel } = this.viewer;
    const index = voxel[this.axes[0]];
    this.slider.value = index + 1;
    this.slider.ariaValueText = this.#numberText(index);
    if (this.slice?.view !== view) this.slice &&= { ...this.slice, codes: null }; // No mask stays under another's name.
    if (!this.element.hidden) this.slices.want(view, channel, index);
    this.#drawSoon();
  }

  /** Return the stored value and the mask's code under the crosshair, if this plane has that very voxel. */
  underCrosshair() {
    const { voxel, scan, view, channel } = this.viewer;
    const { slice, axes } = this;
    if (slice?.index !== voxel[axes[0]] || slice.view !== view || slice.channel !== channel) return null;
    const [row, column] = this.steps.map((step, n) => (scan.shape[axes[n + 1]] - 1 - voxel[axes[n + 1]]) / step);
    const at = row * slice.columns + column;
    return row % 1 || column % 1 ? null : { value: slice.values[at], code: slice.codes?.[at] };
  }

  #numberText(index) {
    return `${this.viewer.scan.is_reversed[this.axes[0]] ? this.count - index : index + 1} of ${this.count}`;
  }

  /**
   * Return for the rows and for the columns: the RAS axis, a voxel's size on the screen, and where the first begins.
   */
  #placement() {
    const { scan, zoom, centre } = this.viewer;
    const room = [this.canvas.clientHeight, this.canvas.clientWidth];
    const axes = this.axes.slice(1);
    const fits = axes.map((axis, n) => (room[n] - 2 * MARGIN) / (scan.shape[axis] * scan.spacing_mm[axis]));
    return axes.map((axis, n) => {
      const size = zoom * Math.min(...fits) * scan.spacing_mm[axis];
      const length = size * scan.shape[axis];
      const slack = Math.max(length - room[n] + 2 * MARGIN, 0) / 2;
      const shift = Math.min(Math.max((centre[axis] + 0.5) * size - length / 2, -slack), slack);
      return { axis, size, start: (room[n] - length) / 2 + shift, middle: (length / 2 + shift) / size - 0.5 };
    });
  }

  #drawSoon() {
    if (this.#isDue) return;
    this.#isDue = true;
    requestAnimationFrame(() => {
      this.#isDue = false;
      if (this.slice && this.canvas.clientWidth) this.#draw();
    });
  }

  #draw() {
    const { slice, viewer } = this;
    const [down, across] = this.#placement();
    const [y, x] = [down, across].map(({ axis, size, start }) => {
      return start + (viewer.scan.shape[axis] - viewer.voxel[axis] - 0.5) * size;
    });
    const crosshair = this.element.querySelector(".crosshair");
    crosshair.hidden = !viewer.shows.crosshair;
    Object.assign(crosshair.firstChild.style, { left: `${x}px`, top: `${y}px` });
    this.#drawPicture(
      new DOMMatrix([across.size * this.steps[1], 0, 0, down.size * this.steps[0], across.start, down.start]),
    );
    const title = this.name[0].toUpperCase() + this.name.slice(1);
    this.element.querySelector(".caption").textContent = `${title}\n${this.#numberText(slice.index)}`;
    viewer.onDrawn();
  }

  /** While one plane scrolls, only the crosshair moves in the others, and their pictures stay. */
  #drawPicture(toScreen) {
    const { canvas, slice, viewer } = this;
    const size = [canvas.clientWidth, canvas.clientHeight].map((side) => Math.round(side * devicePixelRatio));
    const look = `${size} ${toScreen} ${viewer.shows.mask} ${viewer.shows.fill}`;
    if (this.#painted.slice !== slice) this.#painted = { slice };
    if (this.#painted.window !== viewer.window) paintGreys(this.#greys, slice, viewer.scan, viewer.window);
    else if (this.#painted.look === look) return;
    Object.assign(this.#painted, { look, window: viewer.window });
    const pen = clearedPen(canvas, ...size);
    const { a, d, e, f } = new DOMMatrix().scale(devicePixelRatio).multiply(toScreen);
    const place = [e, f, slice.columns * a, slice.rows * d];
    pen.drawImage(this.#greys, ...place);
    if (slice.codes && viewer.shows.mask) this.#drawMask(pen, place);
  }

  #drawMask(pen, [left, top, width, height]) {
    const { slice } = this;
    if (!this.#painted.outlines) {
      this.#painted.outlines = outlines(slice);
      paintFill(this.#fill, slice);
    }
    pen.save();
    Object.assign(pen, { imageSmoothingEnabled: false, globalAlpha: FILL_OPACITY });
    if (this.viewer.shows.fill) pen.drawImage(this.#fill, left, top, width, height);
    pen.restore();
    // Rectangles of whole pixels are sharper than a stroked path, and much quicker without a GPU.
    const thickness = Math.max(Math.round(devicePixelRatio), 1);
    const across = (x) => Math.round(left + (x * width) / slice.columns - thickness / 2);
    const down = (y) => Math.round(top + (y * height) / slice.rows - thickness / 2);
    for (const { number, colour } of largestFirst(slice.view)) {
      pen.fillStyle = `rgb(${colour})`;
      for (const [x, y, toX, toY] of this.#painted.outlines.get(number)) {
        pen.fillRect(across(x), down(y), across(toX) - across(x) + thickness, down(toY) - down(y) + thickness);
      }
    }
  }

  #pointAt({ offsetX, offsetY }) {
    const { shape } = this.viewer.scan;
    const along = this.#placement().map(({ axis, size, start }, n) => {
      return [axis, shape[axis] - 1 - Math.floor(([offsetY, offsetX][n] - start) / size)];
    });
    this.viewer.moveTo(Object.fromEntries(along));
  }

  #pan(moved) {
    this.#placement().forEach(({ axis, size, middle }, n) => (this.viewer.centre[axis] = middle + moved[n] / size));
    this.viewer.update();
  }

  #followWheel() {
    let turned = 0;
    const onWheel = (event) => {
      event.preventDefault();
      const delta = event.deltaMode ? event.deltaY * WHEEL_NOTCH : event.deltaY;
      if (event.ctrlKey) return this.viewer.zoomBy(Math.exp(-Math.sign(delta) * Math.min(Math.abs(delta) / 100, 0.2)));
      turned = Math.sign(turned) === Math.sign(delta) ? turned + delta : delta;
      if (Math.abs(turned) < WHEEL_NOTCH) return;
      this.scroll(-Math.sign(turned));
      turned = 0;
    };
    this.canvas.addEventListener("wheel", onWheel, { passive: false });
  }

  #followPointers() {
    const { canvas, viewer } = this;
    const pressed = new Map();
    let drag = null;
    const apart = ([one, other]) => Math.hypot(one.clientX - other.clientX, one.clientY - other.clientY) || 1;
    const isPointing = (event) => event.pointerType !== "touch" && event.buttons === 1 && !event.shiftKey;
    canvas.addEventListener("contextmenu", (event) => event.preventDefault());
    canvas.addEventListener("dblclick", () => viewer.toggleAlone(this.name));
    canvas.addEventListener("mousedown", (event) => event.preventDefault()); // The slider keeps the focus.
    canvas.addEventListener("pointerdown", (event) => {
      canvas.setPointerCapture(event.pointerId);
      pressed.set(event.pointerId, event);
      drag = pressed.size === 1 ? { from: event, index: viewer.voxel[this.axes[0]], isTap: true } : null;
      this.slider.focus({ preventScroll: true });
      if (isPointing(event)) this.#pointAt(event);
    });
    canvas.addEventListener("pointermove", (event) => {
      const [last, before] = [pressed.get(event.pointerId), [...pressed.values()]];
      if (!last) return;
      pressed.set(event.pointerId, event);
      const moved = [event.clientY - last.clientY, event.clientX - last.clientX];
      if (pressed.size > 1) {
        viewer.zoomBy(apart([...pressed.values()]) / apart(before), { keepsCentre: true });
        this.#pan(moved.map((pixels) => pixels / pressed.size));
      } else if (isPointing(event)) this.#pointAt(event);
      else if (event.buttons === 2) viewer.dragWindow(...moved);
      else if (event.pointerType !== "touch") this.#pan(moved);
      else if (drag) {
        const [up, aside] = [drag.from.clientY - event.clientY, drag.from.clientX - event.clientX];
        drag.isTap &&= Math.hypot(up, aside) < TAP_PIXELS;
        const pixelsPerSlice = Math.min(Math.max(canvas.clientHeight / this.count, 3), 12);
        if (!drag.isTap) viewer.moveTo({ [this.axes[0]]: drag.index + Math.round(up / pixelsPerSlice) });
      }
    });
    canvas.addEventListener(
      "pointerup",
      (event) => event.pointerType === "touch" && drag?.isTap && this.#pointAt(event),
    );
    canvas.addEventListener("lostpointercapture", (event) => pressed.delete(event.pointerId));
  }
}
