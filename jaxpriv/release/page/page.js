import { loadClient } from "./client.js";

const element = (id) => document.getElementById(id);
const fromHex = (text) => Uint8Array.from(text.match(/../g), (byte) => parseInt(byte, 16));

// A new key would give the same photo a new draw, and the draws together say more than one.
function ownKey() {
  localStorage.jaxprivKey ??= JSON.stringify([...crypto.getRandomValues(new Uint8Array(32))]);
  return Uint8Array.from(JSON.parse(localStorage.jaxprivKey));
}

async function reporting(work) {
  element("status").textContent = "Working.";
  element("status").textContent = await work().catch((error) => `Failed: ${error.message}`);
}

async function show(templateOf, photo) {
  element("template").textContent = "";
  element("save").hidden = true;
  const text = JSON.stringify(await templateOf(photo, ownKey()), null, 1);
  element("template").textContent = text;
  element("save").href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  element("save").hidden = false;
  return "Done.";
}

async function check(templateOf) {
  const { key, cases } = await (await fetch("vectors.json")).json();
  let matching = 0;
  for (const { file, template } of cases) {
    const found = await templateOf(await (await fetch(file)).blob(), fromHex(key));
    matching += template.every((value, k) => Math.abs(value - found[k]) < 1e-3 * (1 + Math.abs(value)));
  }
  return `${matching} of ${cases.length} test vectors match.`;
}

reporting(async () => {
  const templateOf = await loadClient();
  element("photo").onchange = ({ target }) =>
    target.files.length && reporting(() => show(templateOf, target.files[0]));
  element("check").onclick = () => reporting(() => check(templateOf));
  element("photo").disabled = element("check").disabled = false;
  return "Ready.";
});
