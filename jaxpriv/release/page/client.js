// The client in a browser: a photo to pixels, pixels to draws, and both to a template.

import * as ort from "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";
import { hmac } from "./node_modules/@noble/hashes/hmac.js";
import { sha256 } from "./node_modules/@noble/hashes/sha2.js";
import { shake256 } from "./node_modules/@noble/hashes/sha3.js";

/** Returns `async (photo: Blob, key: Uint8Array) => number[]`. */
export async function loadClient() {
  const part = await (await fetch("part.json")).json();
  const session = await ort.InferenceSession.create("part.onnx");
  const [size, , channels] = part.input.shape;
  return async (photo, key) => {
    const pixels = await prepare(photo, size, channels);
    const feeds = { inputs: new ort.Tensor(pixels, [1, ...part.input.shape]) };
    if (part.needs_key) {
      feeds.draws = new ort.Tensor(keyedDraws(key, pixels, part.draws), [1, part.draws]);
    }
    const template = [...(await session.run(feeds)).templates.data];
    if (!template.every(Number.isFinite)) throw new Error("The photo is unlike the training images.");
    return template;
  };
}

export function keyedDraws(key, bytes, count) {
  const digest = hmac(sha256, key, bytes);
  const stream = count === 1 ? digest : shake256(digest, { dkLen: 3 * count });
  const draw = (k) => (stream[3 * k] << 16) | (stream[3 * k + 1] << 8) | stream[3 * k + 2];
  return Float32Array.from({ length: count }, (_, k) => draw(k) / 2 ** 24);
}

/** Upright, on white, and the largest central square resized. */
async function prepare(photo, size, channels) {
  const image = await createImageBitmap(photo, { colorSpaceConversion: "none" });
  const { width, height } = image;
  const context = new OffscreenCanvas(width, height).getContext("2d");
  context.fillStyle = "white";
  context.fillRect(0, 0, width, height);
  context.drawImage(image, 0, 0);
  const rgba = context.getImageData(0, 0, width, height).data;
  const grey = (at) => (19595 * rgba[at] + 38470 * rgba[at + 1] + 7471 * rgba[at + 2] + 2 ** 15) >> 16;
  const pixels = new Uint8Array(width * height * channels);
  for (let place = 0; place < width * height; place++) {
    for (let c = 0; c < channels; c++) {
      pixels[place * channels + c] = channels === 1 ? grey(4 * place) : rgba[4 * place + c];
    }
  }
  const side = Math.min(width, height);
  const narrow = resizeAxis(pixels, [height, width, channels], side, size);
  return resizeAxis(narrow, [1, height, size * channels], side, size);
}

/** The central `side` of the middle axis at `size` places, rounded as Pillow's bilinear filter is. */
function resizeAxis(pixels, [outer, length, inner], side, size) {
  const result = new Uint8Array(outer * size * inner);
  const scale = side / size, reach = Math.max(scale, 1), one = 2 ** 22;
  for (let to = 0; to < size; to++) {
    const centre = (length - side) / 2 + (to + 0.5) * scale;
    const first = Math.max(0, Math.trunc(centre - reach + 0.5));
    const count = Math.min(length, Math.trunc(centre + reach + 0.5)) - first;
    const tent = (_, k) => Math.max(0, 1 - Math.abs(first + k + 0.5 - centre) / reach);
    const shares = Array.from({ length: count }, tent), total = shares.reduce((a, b) => a + b);
    const weights = shares.map((share) => Math.round((share / total) * one));
    for (let i = 0; i < outer; i++) {
      for (let j = 0; j < inner; j++) {
        let sum = one / 2;
        for (let k = 0; k < count; k++) sum += weights[k] * pixels[(i * length + first + k) * inner + j];
        result[(i * size + to) * inner + j] = Math.min(255, Math.floor(sum / one));
      }
    }
  }
  return result;
}
