// Link the three planes, and work the tools above them and the legend beside them.

import { Plane } from "./review_plane.js";

const MOST_ZOOM = 16;
const ZOOM_STEP = 1.25;
const byId = (id) => document.getElementById(id);
const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

/** Write a number with all its whole digits, and with at least three that count. */
export function figure(value) {
  return String(Math.abs(value) >= 100 ? Math.round(value) : Number(value.toPrecision(3))).replace("-", "−");
}

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

/** Voxels are given by their RAS indices. A `view` is the server's description of a mask, or of none. */
export class Viewer {
  channel = 0;
  zoom = 1;
  shows = { mask: true, fill: true, crosshair: true };

  constructor(scan, onError) {
    Object.assign(this, { scan, onError, view: scan.bare });
    this.voxel = scan.shape.map((size) => Math.floor(size / 2));
    this.centre = [...this.voxel];
    this.planes = Object.keys(scan.planes).map((name) => new Plane(name, this));
    byId("channel").replaceChildren(...scan.channels.map(({ name }) => new Option(name)));
    byId("channel").hidden = scan.channels.length < 2;
    byId("viewer").hidden = false;
    this.#followTools();
    this.#followKeys();
    this.#setLayout(matchMedia("(min-width: 60rem)").matches ? "all" : "axial");
    this.#setChannel(0);
  }

  show(view) {
    this.view = view;
    byId("legend").replaceChildren(...view.structures.map((structure) => this.#legendEntry(structure)));
    byId("absent").hidden = !view.absent.length;
    byId("absent").querySelector("summary").textContent = `Not in this mask: ${view.absent.length}`;
    byId("absent").querySelector("p").textContent = view.absent.join(", ");
    if (view.has_mask) byId("show-mask").checked = this.shows.mask = true;
    this.update();
  }

  /** Move the crosshair along the axes that `indices` has. */
  moveTo(indices) {
    this.voxel = this.voxel.map((at, axis) => clamp(indices[axis] ?? at, 0, this.scan.shape[axis] - 1));
    this.update();
  }

  goTo(structure) {
    this.centre = [...structure.voxel];
    this.moveTo(structure.voxel);
  }

  zoomBy(factor, { keepsCentre = false } = {}) {
    this.zoom = clamp(this.zoom * factor, 1, MOST_ZOOM);
    if (!keepsCentre) this.centre = [...this.voxel];
    this.update();
  }

  /** Dragging down raises the level, and dragging to the right widens the window. */
  dragWindow(down, right) {
    const { low, high } = this.window;
    this.#setWindowBy((high - low) * Math.exp(right / 200), (low + high) / 2 + (down * (high - low)) / 300);
  }

  toggleAlone(name) {
    if (matchMedia("(min-width: 60rem)").matches) this.#setLayout(this.layout === name ? "all" : name);
  }

  update() {
    if (this.window) for (const plane of this.planes) plane.update();
  }

  /** Say what lies under the crosshair. */
  onDrawn() {
    const under = this.planes.map((plane) => plane.underCrosshair()).find(Boolean);
    const numbers = this.view.codes[under?.code] ?? [];
    const { scan, view } = this;
    view.structures.forEach(
      ({ number }, n) => (byId("legend").children[n].firstChild.ariaCurrent = numbers.includes(number)),
    );
    const names = view.structures.filter(({ number }) => numbers.includes(number)).map(({ name }) => name);
    const value = under && `${figure(under.value * scan.slope + scan.intercept)} ${scan.channels[this.channel].unit}`;
    byId("readout").textContent = `At the crosshair: ${under ? [value.trim(), ...names].join(" · ") : "…"}`;
  }

  #legendEntry(structure) {
    const swatch = element("span", "swatch");
    swatch.style.background = `rgb(${structure.colour})`;
    const mean = `mean ${figure(structure.means[this.channel])} ${this.scan.channels[this.channel].unit}`.trim();
    const facts = element("small", "", mean, structure.components > 1 ? ` · ${structure.components} parts` : "");
    if (structure.touches_edge) facts.append(" · ", element("span", "cut", "at the edge"));
    const volume = element("span", "number", `${figure(structure.volume_ml)} mL`);
    const button = element("button", "", swatch, element("span", "name", structure.name), volume, facts);
    button.addEventListener("click", () => {
      this.goTo(structure);
      byId("planes").scrollIntoView({ block: "nearest" });
    });
    return element("li", "", button);
  }

  #setLayout(name) {
    byId("planes").className = this.layout = name;
    byId("layout").querySelector(`[value=${name}]`).checked = true;
    for (const plane of this.planes) plane.element.hidden = name !== "all" && name !== plane.name;
    this.update();
  }

  #setChannel(number) {
    this.channel = number;
    this.presets = this.scan.channels[number].windows;
    const custom = Object.assign(new Option("Custom"), { disabled: true, hidden: true });
    byId("window").replaceChildren(...this.presets.map(({ name }) => new Option(name)), custom);
    this.#setWindow(
      this.presets.find(({ name }) => name === sessionStorage.getItem("review-window")) ?? this.presets[0],
    );
    this.show(this.view);
  }

  #choosePreset(number) {
    if (!this.presets[number]) return;
    sessionStorage.setItem("review-window", this.presets[number].name); // The next scan opens with it.
    this.#setWindow(this.presets[number]);
  }

  #setWindowBy(width, level) {
    const [low, high] = [level - width / 2, level + width / 2];
    this.#setWindow(low < high && Number.isFinite(high - low) ? { name: "Custom", low, high } : this.window);
  }

  #setWindow(window) {
    this.window = window;
    const width = window.high - window.low;
    const rounded = (value) => Number(value.toFixed(clamp(2 - Math.floor(Math.log10(width)), 0, 20)));
    byId("window").value = window.name;
    byId("width").value = rounded(width);
    byId("level").value = rounded(window.low + width / 2);
    this.update();
  }

  #followTools() {
    const on = (id, type, listener) => byId(id).addEventListener(type, listener);
    on("layout", "change", ({ target }) => this.#setLayout(target.value));
    on("channel", "change", ({ target }) => this.#setChannel(target.selectedIndex));
    on("window", "change", ({ target }) => this.#choosePreset(target.selectedIndex));
    for (const id of ["width", "level"]) {
      on(id, "change", () => this.#setWindowBy(byId("width").valueAsNumber, byId("level").valueAsNumber));
    }
    for (const name of Object.keys(this.shows)) {
      byId(`show-${name}`).checked = true; // Firefox would restore the state before a reload.
      on(`show-${name}`, "change", ({ target }) => {
        this.shows[name] = target.checked;
        this.update();
      });
    }
    on("zoom-in", "click", () => this.zoomBy(ZOOM_STEP));
    on("zoom-out", "click", () => this.zoomBy(1 / ZOOM_STEP));
    on("zoom-fit", "click", () => this.zoomBy(0));
  }

  /** A plane's slider takes the arrow keys itself. The other keys work wherever nothing is typed or chosen. */
  #followKeys() {
    const buttons = {
      m: "show-mask",
      f: "show-fill",
      c: "show-crosshair",
      "+": "zoom-in",
      "=": "zoom-in",
      "-": "zoom-out",
      0: "zoom-fit",
    };
    document.addEventListener("keydown", (event) => {
      const { target, key } = event;
      if (event.ctrlKey || event.metaKey || event.altKey || target.closest("dialog, select, [type=number]")) return;
      const slices = target.closest("input, #warnings")
        ? 0
        : { ArrowUp: 1, ArrowDown: -1, PageUp: 10, PageDown: -10 }[key];
      if (slices && this.layout === "all") this.planes[0].scroll(slices);
      else if (/^[1-9]$/.test(key)) this.#choosePreset(key - 1);
      else if (buttons[key.toLowerCase()]) byId(buttons[key.toLowerCase()]).click();
      else return;
      event.preventDefault();
    });
  }
}
