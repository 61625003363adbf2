// The first page: a model and a cluster in, a plan's page out.
import { get, send } from "../core/api.js";
import { el, fill, view } from "../core/dom.js";
import {
  fieldProblem,
  givenOnly,
  keepInAddress,
  onSubmit,
  readOptions,
  restoreFromAddress,
  withoutSeparators,
} from "../core/forms.js";
import { at, given } from "../core/given.js";
import { planned } from "../core/jobs.js";

const FILE = "file";

function isChanged(input) {
  if (input.options) return input.selectedIndex > 0;
  return input.type === "checkbox" ? input.checked : input.value !== "";
}

export async function formPage() {
  const ui = view("form");
  const { form } = ui;
  const saved = (await get(at`v1/names/clusters?limit=1000`)).items.map(({ name }) => `saved:${name}`);
  const options = (names, usual) => [
    names.map((name) => el("option", { selected: name === usual && "" }, name)),
    el("option", { value: FILE }, "Upload a file…"),
  ];
  fill(form.model, options(given.models, "llama3-8b"));
  fill(form.device, options([...Object.keys(given.devices), ...saved], "h100"));
  form.launcher.append(...given.launchers.map((name) => el("option", {}, name)));
  form.imbalance.placeholder = given.imbalance;
  restoreFromAddress(form);
  ui.more.open = [...ui.more.querySelectorAll("input, select, textarea")].some(isChanged);

  function showFields() {
    ui.modelFile.hidden = form.model.value !== FILE;
    ui.clusterFile.hidden = form.device.value !== FILE;
    ui.nodes.hidden = ui.perNode.hidden = ui.pools.hidden = !Object.hasOwn(given.devices, form.device.value);
  }
  showFields();
  form.addEventListener("change", showFields);

  // "Devices a node" follows the device until it is given a value of its own.
  const usual = () => String(given.devices[form.device.value] ?? form.per_node.value);
  if (!new URLSearchParams(location.search).has("per_node")) form.per_node.value = usual();
  let isTyped = form.per_node.value !== usual();
  form.per_node.addEventListener("input", () => (isTyped = form.per_node.value !== ""));
  form.device.addEventListener("change", () => isTyped || (form.per_node.value = usual()));

  onSubmit(form, ui.outcome, async () => {
    keepInAddress(form);
    const model =
      form.model.value === FILE ? await uploaded("model", form.model_file) : JSON.stringify(form.model.value);
    const cluster =
      form.device.value === FILE
        ? await uploaded("cluster", form.cluster_file)
        : JSON.stringify(clusterName(form));
    // An upload stays text: read and written again here, its 1.0 would become 1, and its 64-bit integers be rounded.
    const others = Object.entries(givenOnly(readOptions(form))).map(
      ([name, value]) => `,"${name}":${JSON.stringify(value)}`,
    );
    const id = await planned(
      at`v1/plans`,
      `{"model":${model},"cluster":${cluster}${others.join("")}}`,
      ui.outcome,
    );
    fill(ui.outcome);
    location.assign(at`plans/${id}`);
  });
  return ui.root;
}

function clusterName(form) {
  if (!Object.hasOwn(given.devices, form.device.value)) return form.device.value;
  const [nodes, perNode] = [form.nodes, form.per_node].map((input) => withoutSeparators(input.value.trim()));
  if (![nodes, perNode].every((text) => /^0*[1-9]\d*$/.test(text))) {
    throw fieldProblem("cluster", "The nodes and the devices a node must be whole numbers, 1 or more.");
  }
  const isOneNode = Number(nodes) === 1 && Number(perNode) <= given.devices[form.device.value];
  const first = `${form.device.value}:${isOneNode ? perNode : `${nodes}x${perNode}`}`;
  const others = form.pools.value.trim().replace(/^\+/, "");
  return others ? `${first}+${others}` : first;
}

/** The JSON text that the server reads out of a file. */
async function uploaded(field, input) {
  const [file] = input.files;
  if (!file) throw fieldProblem(field, "Choose a file.");
  if (file.size > given.max_upload_bytes)
    throw fieldProblem(field, `${file.name} is larger than this server takes.`);
  const url = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () =>
      reject(fieldProblem(field, `${file.name} has changed or cannot be read. Choose it again.`));
    reader.readAsDataURL(file);
  });
  try {
    return await (
      await send("POST", at`v1/uploads`, {
        field,
        name: file.name.slice(-200),
        content: url.split(",")[1] ?? "",
      })
    ).text();
  } catch (error) {
    throw [413, 422].includes(error.status)
      ? fieldProblem(field, error.message.replace(`${field}: `, ""))
      : error;
  }
}
