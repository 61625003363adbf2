// Runs before the first paint, so that a chosen theme does not flash the other one.
(() => {
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)");
  const other = () =>
    (root.dataset.theme ?? (system.matches ? "dark" : "light")) === "dark" ? "light" : "dark";
  const stored = (use) => {
    try {
      return use(localStorage);
    } catch {
      return null; // a browser may deny a file its storage
    }
  };
  const chosen = stored((storage) => storage.getItem("shardplan-theme"));
  if (chosen) root.dataset.theme = chosen;

  addEventListener("DOMContentLoaded", () => {
    const button = document.getElementById("theme");
    const announce = () => {
      button.textContent = other() === "dark" ? "Dark theme" : "Light theme";
      dispatchEvent(new Event("themechange"));
    };
    button.addEventListener("click", () => {
      root.dataset.theme = other();
      stored((storage) => storage.setItem("shardplan-theme", root.dataset.theme));
      announce();
    });
    system.addEventListener("change", announce);
    announce();
  });
})();
