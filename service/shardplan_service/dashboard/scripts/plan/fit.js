// Does it fit?
import { aside, code, el, figure, fill, load, view } from "../core/dom.js";
import { byteUnit, bytes, capital, plural, sum } from "../core/format.js";
import { table } from "../core/table.js";
import { bar, legend, memoryKind, memoryParts } from "../drawings/bars.js";
import { axis, chart, colour, plain, rule } from "../drawings/charts.js";
import { replayOf, staleNote } from "./findings.js";
import { roomOf, stageRows, stageWithMost } from "./stages.js";

export function fitSection(plan) {
  const ui = view("fit");
  const { peak_bytes: peak, reserve_bytes: reserve, limit_bytes: limit } = plan.memory;
  const shown = (key) => figure(plan, `memory.${key}_bytes`, bytes);
  const gap = bytes(Math.abs(limit - peak - reserve));
  fill(
    ui.answer,
    el(
      "span",
      { class: ["verdict", plan.fits ? "good" : "bad"] },
      plan.fits ? `Yes, with ${gap} to spare.` : `No, it is ${gap} over.`,
    ),
    [
      ` At the peak the fullest device${plan.pipeline ? `, in stage ${fullestStage(plan)},` : ""} holds `,
      shown("peak"),
      " of tensors",
    ],
    reserve > 0 && [" and a reserve of ", shown("reserve"), " for the runtime"],
    [", against a limit of ", shown("limit"), "."],
    plan.memory.host_bytes > 0 && [" A device offloads up to ", shown("host"), " to its host."],
  );
  if (plan.saved_tensors) {
    ui.saved.hidden = false;
    load(ui.saved, "Looking at the saved tensors", async (say) => savedTensors(await replayOf(plan, say)));
  }
  fill(ui.bar, bar(memoryParts(plan), Math.max(limit, peak + reserve), { limit }), legend(memoryParts(plan)));
  load(ui.curve, "Replaying the step", async (say) => {
    const replay = await replayOf(plan, say);
    const which = plan.passes > 1 ? "The step's last pass" : "The step";
    const drawn = plan.pipeline
      ? byStage(plan, replay)
      : described(which, replay.memory, replay, limit - reserve);
    return [staleNote(plan, replay), drawn];
  });
  if (plan.pipeline) fill(ui.curveTitle, "Memory by stage");
  return ui.root;
}

function savedTensors(replay) {
  const columns = [
    { name: "Result of", cell: ({ op, module }) => [op, module && [" in ", code(module)]] },
    { name: "For backward", cell: ({ fate }) => capital(fate) },
    { name: "Tensors", kind: "number", cell: ({ count }) => count },
  ];
  return [
    el("h3", {}, "Tensors that the device does not keep"),
    table(columns, replay.saved_tensors, { narrow: true }),
  ];
}

/** The stage that `plan.memory` is about: the one nearest its own limit. */
function fullestStage(plan) {
  const { peak_bytes: peak, limit_bytes: limit } = plan.memory;
  return stageWithMost(plan, (stage) => Number(stage.peak_bytes === peak && (stage.limit_bytes ?? limit) === limit));
}

function byStage(plan, replay) {
  const place = el("div");
  const curves = replay.pipeline.stages.map(({ memory }) => memory);
  const most = Math.max(...curves.flatMap(({ samples }) => samples.map((sample) => sum(sample.bytes))));
  function cells(stage) {
    const { kinds, samples } = curves[stage];
    const peak = samples.reduce((a, b) => (sum(b.bytes) > sum(a.bytes) ? b : a));
    const parts = kinds.map((kind, n) => ({ ...memoryKind(kind), value: peak.bytes[n] }));
    const shown = (key, format) => figure(plan, `pipeline.stages.${stage}.${key}`, format);
    const unit =
      plan.pipeline.interleave > 1 ? ["pass through a chunk", "passes through chunks"] : ["pass", "passes"];
    return [
      bar(parts, most),
      shown("peak_bytes", bytes),
      plan.pipeline.stages[stage].limit_bytes && [" of ", shown("limit_bytes", bytes)],
      [" · ", shown("in_flight", (n) => plural(n, ...unit)), " in flight"],
    ];
  }
  function choose(stage) {
    rows.mark(stage);
    const which = `Stage ${stage} in its fullest forward and backward`;
    fill(place, described(which, curves[stage], replay, roomOf(plan, stage)));
  }
  const rows = stageRows(plan, "Memory by stage", cells, choose);
  choose(fullestStage(plan));
  return el("div", { class: "stack" }, rows, place);
}

function described(which, memory, { operators }, room) {
  const drawn = memory.kinds.filter((_, n) => memory.samples.some((sample) => sample.bytes[n]));
  return [
    aside(`${which}, operator by operator.`),
    curve(memory, operators, room),
    legend(drawn.map(memoryKind)),
  ];
}

function curve(memory, operators, room) {
  const totals = memory.samples.map((sample) => sum(sample.bytes));
  const peak = Math.max(...totals);
  const top = room < 2 * peak ? Math.max(peak, room) : peak;
  const [unitName, unit] = byteUnit(top);
  const x = memory.samples.map((sample) => sample.place);
  const phases = [...Map.groupBy(memory.samples, (sample) => sample.phase)].filter(
    ([, samples]) => samples.length > x.length / 10,
  );
  const words = ({ phase, operator, bytes: sizes }) => [
    `${bytes(sum(sizes))} in ${plain(phase)}`,
    ...[operators[operator].module].filter(Boolean).map(plain),
    ...memory.kinds
      .map((kind, n) => sizes[n] && `${plain(memoryKind(kind).name)} ${bytes(sizes[n])}`)
      .filter(Boolean)
      .reverse(),
  ];

  return chart(`Memory over the step, which peaks at ${bytes(peak)}`, 270, () => {
    const layers = memory.kinds.map((kind, n) => ({
      x,
      y: memory.samples.map((sample) => sample.bytes[n] / unit),
      stackgroup: "memory",
      mode: "lines",
      line: { width: 0, shape: x.length < 100 ? "hvh" : "linear" },
      fillcolor: colour(memoryKind(kind).colour),
      hoverinfo: "skip",
    }));
    const hovertext = memory.samples.map((sample) => words(sample).join("<br>"));
    const total = {
      x,
      y: totals.map((n) => n / unit),
      mode: "lines",
      line: { width: 0 },
      hoverinfo: "text",
      hovertext,
    };
    const ticks = {
      tickvals: phases.map(([, all]) => (all[0].place + all.at(-1).place) / 2),
      ticktext: phases.map(([name]) => plain(name)),
    };
    const mark = {
      x: x[totals.indexOf(peak)],
      y: peak / unit,
      text: `Peak ${bytes(peak)}`,
      font: { color: colour("ink") },
      bgcolor: colour("card"),
    };
    const side = mark.x > 0.8 * x.at(-1) ? -1 : 1;
    const limits =
      room > 0 && room <= top ? [rule({ y: room / unit }, `Room for tensors: ${bytes(room)}`)] : [];
    const layout = {
      hovermode: "x",
      xaxis: axis(null, { ...ticks, showgrid: false, range: [0, x.at(-1)] }),
      yaxis: axis(unitName, { range: [0, (1.14 * top) / unit] }),
      shapes: limits.map(({ shape }) => shape),
      annotations: [
        ...limits.map(({ label }) => label),
        { ...mark, ax: 80 * side, ay: 12, arrowhead: 0, arrowwidth: 1, arrowcolor: colour("ink") },
      ],
    };
    return { data: [...layers, total], layout };
  });
}
