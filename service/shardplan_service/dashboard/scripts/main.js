import { load } from "./core/dom.js";
import { given, offline } from "./core/given.js";
import { watchKey } from "./core/key.js";
import { batchPage } from "./pages/batch.js";
import { formPage } from "./pages/form.js";
import { jobPage, jobsPage } from "./pages/jobs.js";
import { batchesPage, plansPage, workersPage } from "./pages/lists.js";
import { comparePage, planPage } from "./pages/plan.js";
import { reshardPage } from "./pages/reshard.js";

const PAGES = {
  "/": formPage,
  "/plans": plansPage,
  "/plans/{id}": planPage,
  "/plans/{id}/compare/{other}": comparePage,
  "/jobs": jobsPage,
  "/jobs/{id}": jobPage,
  "/batches": batchesPage,
  "/batches/{id}": batchPage,
  "/workers": workersPage,
  "/reshard": reshardPage,
};

document.documentElement.classList.toggle("offline", offline);
if (!offline) watchKey();
for (const link of document.querySelectorAll(".top nav a")) {
  if (link.getAttribute("href").replace(given.root, "") === given.page.split("/")[1])
    link.ariaCurrent = "page";
}
await load(document.getElementById("main"), "Loading", (say) => PAGES[given.page](given.params, say));
document.getElementById(location.hash.slice(1))?.scrollIntoView();
