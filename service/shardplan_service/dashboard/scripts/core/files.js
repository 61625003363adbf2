// Taking text away: to the clipboard, or to a file.
import { button, el } from "./dom.js";

export function download(name, content) {
  const href = URL.createObjectURL(new Blob([content]));
  el("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page on plain HTTP, as on most clusters, has no clipboard API.
    const put = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", put);
    const done = document.execCommand("copy");
    document.removeEventListener("copy", put);
    return done;
  }
}

export function copyButton(label, text) {
  const node = button(label, async () => {
    node.textContent = (await copy(text)) ? "Copied" : "The browser refused";
    setTimeout(() => (node.textContent = label), 2000);
  });
  node.ariaLive = "polite";
  return node;
}
