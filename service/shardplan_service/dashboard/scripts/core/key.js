// The API key stays in this browser, and goes only into the Authorization header.
import { view } from "./dom.js";

const NAME = "shardplan-key";
let asking = null;

export const storedKey = () => sessionStorage.getItem(NAME) ?? localStorage.getItem(NAME);

function forget() {
  sessionStorage.removeItem(NAME);
  localStorage.removeItem(NAME);
}

export function offerToForget() {
  const button = document.getElementById("forget-key");
  button.hidden = !storedKey();
  button.onclick = () => {
    forget();
    location.reload();
  };
}

/** Whether the user gave a key. Requests that are refused together share one dialog. */
export function askForKey() {
  asking ??= new Promise((resolve) => {
    const { root, form, refused } = view("key");
    refused.hidden = !storedKey();
    forget();
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      (form.remember.checked ? localStorage : sessionStorage).setItem(NAME, form.key.value.trim());
      root.close();
    });
    root.addEventListener("close", () => {
      root.remove();
      asking = null;
      offerToForget();
      resolve(Boolean(storedKey()));
    });
    document.body.append(root);
    root.showModal();
  });
  return asking;
}
