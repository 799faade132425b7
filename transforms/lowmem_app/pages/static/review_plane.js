// Draw one plane in its true proportions, and follow the mouse, the fingers and the keys in it.

import { Slices, largestFirst, outlines, paintFill, paintGreys } from "./review_slices.js";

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
      if (pages) event.preventDefault(), this.scroll(pages);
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

  /** Return for the rows and for the columns: the RAS axis, a voxel's size on the screen, and where the first begins. */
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
    const { canvas, slice, viewer } = this;
    [canvas.width, canvas.height] = [canvas.clientWidth, canvas.clientHeight].map((side) => Math.round(side * devicePixelRatio));
    const pen = canvas.getContext("2d");
    const [down, across] = this.#placement();
    const toScreen = new DOMMatrix([across.size * this.steps[1], 0, 0, down.size * this.steps[0], across.start, down.start]);
    if (this.#painted.slice !== slice) this.#painted = { slice };
    if (this.#painted.window !== viewer.window) paintGreys(this.#greys, slice, viewer.scan, viewer.window);
    this.#painted.window = viewer.window;
    pen.scale(devicePixelRatio, devicePixelRatio);
    const place = [across.start, down.start, slice.columns * toScreen.a, slice.rows * toScreen.d];
    pen.drawImage(this.#greys, ...place);
    if (slice.codes && viewer.shows.mask) this.#drawMask(pen, toScreen, place);
    if (viewer.shows.crosshair) this.#drawCrosshair(pen, down, across);
    const title = this.name[0].toUpperCase() + this.name.slice(1);
    this.element.querySelector(".caption").textContent = `${title}\n${this.#numberText(slice.index)}`;
    viewer.onDrawn();
  }

  #drawMask(pen, toScreen, place) {
    if (!this.#painted.outlines) {
      this.#painted.outlines = outlines(this.slice);
      paintFill(this.#fill, this.slice);
    }
    pen.save();
    Object.assign(pen, { imageSmoothingEnabled: false, globalAlpha: FILL_OPACITY, lineWidth: 1.25, lineCap: "square" });
    if (this.viewer.shows.fill) pen.drawImage(this.#fill, ...place);
    pen.globalAlpha = 1;
    for (const { number, colour } of largestFirst(this.slice.view)) {
      if (!this.#painted.outlines.has(number)) continue;
      const path = new Path2D();
      path.addPath(this.#painted.outlines.get(number), toScreen);
      pen.strokeStyle = `rgb(${colour})`;
      pen.stroke(path);
    }
    pen.restore();
  }

  /** The lines leave a gap around the voxel, and stop short of the side markers. */
  #drawCrosshair(pen, down, across) {
    const { scan, voxel } = this.viewer;
    const [y, x] = [down, across].map(({ axis, size, start }) => start + (scan.shape[axis] - voxel[axis] - 0.5) * size);
    const [gap, rim] = [12, MARGIN + 6];
    pen.fillStyle = "#6cb0ffa0";
    pen.fillRect(rim, y - 0.5, Math.max(x - gap - rim, 0), 1);
    pen.fillRect(x + gap, y - 0.5, Math.max(this.canvas.clientWidth - rim - x - gap, 0), 1);
    pen.fillRect(x - 0.5, rim, 1, Math.max(y - gap - rim, 0));
    pen.fillRect(x - 0.5, y + gap, 1, Math.max(this.canvas.clientHeight - rim - y - gap, 0));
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
    canvas.addEventListener("pointerup", (event) => event.pointerType === "touch" && drag?.isTap && this.#pointAt(event));
    canvas.addEventListener("lostpointercapture", (event) => pressed.delete(event.pointerId));
  }
}
