// The API key stays in this browser, and goes only into the Authorization header.
import { view } from "./dom.js";

const NAME = "shardplan-key";
let asking = null;
const answered = new Set();

export const storedKey = () => sessionStorage.getItem(NAME) ?? localStorage.getItem(NAME);

function forget() {
  sessionStorage.removeItem(NAME);
  localStorage.removeItem(NAME);
}

/** What a page shows is for the key that fetched it, so under another key the page starts again. */
function dropOtherKeysData() {
  if ([...answered].every((key) => key === storedKey())) return;
  document.getElementById("main").replaceChildren();
  location.reload();
}

export function noteAnswer(key) {
  answered.add(key);
  dropOtherKeysData();
}

export function watchKey() {
  addEventListener("pageshow", dropOtherKeysData); // Back restores a page as it was left
  addEventListener("storage", dropOtherKeysData); // another tab changed the key
  offerToForget();
}

function offerToForget() {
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
