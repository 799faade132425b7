// Fetch the slices of one plane, and turn their values into pixels.

import { request } from "./page.js";

const ARRAYS = {
  int8: Int8Array,
  uint8: Uint8Array,
  int16: Int16Array,
  uint16: Uint16Array,
  int32: Int32Array,
  uint32: Uint32Array,
  float32: Float32Array,
};
const KEPT_BYTES = 32 * 2 ** 20;
const keyOf = ({ view, channel, index }) => `${view.view} ${channel} ${index}`;

/**
 * A plane has one request under way at most. It then asks for the slice that is wanted by then, or else for the next.
 */
export class Slices {
  #kept = new Map();
  #wanted = null;
  #step = 0; // It is 1 or -1 while the user goes from slice to slice.
  #isFetching = false;

  constructor(scan, plane, onSlice, onError) {
    const { axes, steps } = scan.planes[plane];
    [this.rows, this.columns] = steps.map((step, n) => Math.ceil(scan.shape[axes[n + 1]] / step));
    Object.assign(this, { scan, plane, onSlice, onError, count: scan.shape[axes[0]] });
  }

  /** Have `onSlice` called with this slice, at once if it is kept. */
  want(view, channel, index) {
    if (index !== this.#wanted?.index) this.#step = index - this.#wanted?.index;
    this.#wanted = { view, channel, index };
    if (this.#kept.has(keyOf(this.#wanted))) this.onSlice(this.#kept.get(keyOf(this.#wanted)));
    if (!this.#isFetching) this.#fetchMissing();
  }

  #missing() {
    const next = { ...this.#wanted, index: this.#wanted.index + this.#step };
    const isAhead = Math.abs(this.#step) === 1 && next.index >= 0 && next.index < this.count;
    return [this.#wanted, ...(isAhead ? [next] : [])].find((each) => !this.#kept.has(keyOf(each)));
  }

  async #fetchMissing() {
    this.#isFetching = true;
    try {
      for (let asked; (asked = this.#missing());) {
        const wasWanted = asked === this.#wanted;
        const slice = await this.#fetch(asked);
        // While the user scrolls, a slice on the way is better than none. One of another mask is never shown.
        const { view, channel } = this.#wanted;
        const isOnTheWay = wasWanted && slice.view === view && slice.channel === channel;
        const best = this.#kept.get(keyOf(this.#wanted)) ?? (isOnTheWay && slice);
        if (best) this.onSlice(best);
      }
    } catch (error) {
      this.onError(error);
    } finally {
      this.#isFetching = false;
    }
  }

  async #fetch({ view, channel, index }) {
    const query = { view: view.view, plane: this.plane, index, channel };
    const bytes = await (await request("review/slice", { query })).arrayBuffer();
    const values = new ARRAYS[this.scan.dtype](bytes, 0, this.rows * this.columns);
    const codes = view.has_mask ? new Uint16Array(bytes.slice(values.byteLength)) : null;
    const slice = { view, channel, index, rows: this.rows, columns: this.columns, values, codes };
    this.#kept.set(keyOf(slice), slice);
    while (this.#kept.size > 2 + KEPT_BYTES / bytes.byteLength) this.#kept.delete(this.#kept.keys().next().value);
    return slice;
  }
}

export function largestFirst(view) {
  return [...view.structures].sort((one, other) => other.volume_ml - one.volume_ml);
}

/** Paint a slice into `canvas`, from black at `low` to white at `high`. */
export function paintGreys(canvas, { rows, columns, values }, { slope, intercept }, { low, high }) {
  const image = new ImageData(columns, rows);
  const scale = 255 / (high - low);
  for (let n = 0, pixels = image.data; n < values.length; n++) {
    pixels[4 * n] = pixels[4 * n + 1] = pixels[4 * n + 2] = (values[n] * slope + intercept - low) * scale;
    pixels[4 * n + 3] = 255;
  }
  put(canvas, image);
}

/** Paint each voxel of a mask into `canvas`, in the colour of its smallest structure. */
export function paintFill(canvas, { view, rows, columns, codes }) {
  const image = new ImageData(columns, rows);
  const colourOf = new Map(view.structures.map(({ number, colour }) => [number, [...colour, 255]]));
  const bytes = new Uint8Array(4 * 2 ** 16);
  for (const [code, numbers] of Object.entries(view.codes)) bytes.set(colourOf.get(numbers[0]), 4 * code);
  const [colours, pixels] = [bytes, image.data].map(({ buffer }) => new Uint32Array(buffer));
  for (let n = 0; n < codes.length; n++) pixels[n] = colours[codes[n]];
  put(canvas, image);
}

/**
 * Return each structure's outline by its number, as lines [x, y, toX, toY] between voxels, also beneath other
 * structures.
 */
export function outlines({ view, rows, columns, codes }) {
  const lines = new Map(view.structures.map(({ number }) => [number, []]));
  const addLine = (code, otherCode, line) => {
    const [one, other] = [view.codes[code] ?? [], view.codes[otherCode] ?? []];
    for (const number of one) if (!other.includes(number)) lines.get(number).push(line);
    for (const number of other) if (!one.includes(number)) lines.get(number).push(line);
  };
  const blank = new Uint16Array(columns);
  for (let y = 0, above = blank; y <= rows; y++) {
    const row = y < rows ? codes.subarray(y * columns, (y + 1) * columns) : blank;
    for (let x = 0, left = 0; x <= columns; x++) {
      const code = x < columns ? row[x] : 0;
      if (x < columns && code !== above[x]) addLine(code, above[x], [x, y, x + 1, y]);
      if (code !== left) addLine(code, left, [x, y, x, y + 1]);
      left = code;
    }
    above = row;
  }
  return lines;
}

/**
 * Return the context of a blank canvas of this size. Setting a canvas's size takes new memory, even if it is the same.
 */
export function clearedPen(canvas, width, height) {
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  const pen = canvas.getContext("2d");
  pen.resetTransform();
  pen.clearRect(0, 0, width, height);
  return pen;
}

function put(canvas, image) {
  clearedPen(canvas, image.width, image.height).putImageData(image, 0, 0);
}
