// Fetch the slices of one plane, and turn their values into pixels.

import { request } from "./page.js";

const ARRAYS = {
  int8: Int8Array, uint8: Uint8Array, int16: Int16Array, uint16: Uint16Array,
  int32: Int32Array, uint32: Uint32Array, float32: Float32Array,
};
const KEPT_BYTES = 32 * 2 ** 20;

/** A plane has one request under way at most, and then asks for the slice that is wanted by then. */
export class Slices {
  #kept = new Map();
  #wanted = null;
  #isFetching = false;

  constructor(scan, plane, onSlice, onError) {
    const { axes, steps } = scan.planes[plane];
    [this.rows, this.columns] = steps.map((step, n) => Math.ceil(scan.shape[axes[n + 1]] / step));
    Object.assign(this, { scan, plane, onSlice, onError });
  }

  /** Have `onSlice` called with this slice, at once if it is kept. */
  want(view, channel, index) {
    const key = `${view.view} ${channel} ${index}`;
    if (this.#kept.has(key)) {
      this.#wanted = null;
      this.onSlice(this.#kept.get(key));
    } else {
      this.#wanted = { key, view, channel, index };
      if (!this.#isFetching) this.#fetchWanted();
    }
  }

  async #fetchWanted() {
    this.#isFetching = true;
    try {
      while (this.#wanted) {
        const asked = this.#wanted;
        const slice = await this.#fetch(asked);
        // While the user scrolls, a slice on the way is better than none. One of another mask is never shown.
        if (this.#wanted?.view === asked.view && this.#wanted.channel === asked.channel) this.onSlice(slice);
        if (this.#wanted?.key === asked.key) this.#wanted = null;
      }
    } catch (error) {
      this.onError(error);
    } finally {
      this.#isFetching = false;
    }
  }

  async #fetch({ key, view, channel, index }) {
    const query = { view: view.view, plane: this.plane, index, channel };
    const bytes = await (await request("review/slice", { query })).arrayBuffer();
    const values = new ARRAYS[this.scan.dtype](bytes, 0, this.rows * this.columns);
    const codes = view.has_mask ? new Uint16Array(bytes.slice(values.byteLength)) : null;
    const slice = { view, channel, index, rows: this.rows, columns: this.columns, values, codes };
    this.#kept.set(key, slice);
    while (this.#kept.size > 1 + KEPT_BYTES / bytes.byteLength) this.#kept.delete(this.#kept.keys().next().value);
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
  const colours = [];
  for (const [code, numbers] of Object.entries(view.codes)) colours[code] = colourOf.get(numbers[0]);
  for (let n = 0; n < codes.length; n++) if (codes[n] && colours[codes[n]]) image.data.set(colours[codes[n]], 4 * n);
  put(canvas, image);
}

/** Return the outline of each structure by its number. It follows the voxels' edges, also beneath other structures. */
export function outlines({ view, rows, columns, codes }) {
  const paths = new Map();
  const codeAt = (row, column) => (row >= 0 && row < rows && column >= 0 && column < columns ? codes[row * columns + column] : 0);
  const addEdge = (code, otherCode, x, y, toX, toY) => {
    const [one, other] = [view.codes[code] ?? [], view.codes[otherCode] ?? []];
    for (const number of [...one, ...other]) {
      if (one.includes(number) && other.includes(number)) continue;
      if (!paths.has(number)) paths.set(number, new Path2D());
      paths.get(number).moveTo(x, y);
      paths.get(number).lineTo(toX, toY);
    }
  };
  for (let y = 0; y <= rows; y++) {
    for (let x = 0; x <= columns; x++) {
      const code = codeAt(y, x);
      if (code !== codeAt(y - 1, x)) addEdge(code, codeAt(y - 1, x), x, y, x + 1, y);
      if (code !== codeAt(y, x - 1)) addEdge(code, codeAt(y, x - 1), x, y, x, y + 1);
    }
  }
  return paths;
}

function put(canvas, image) {
  [canvas.width, canvas.height] = [image.width, image.height];
  canvas.getContext("2d").putImageData(image, 0, 0);
}
