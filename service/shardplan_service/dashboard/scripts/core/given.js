/** What Python put into the page: its route, the presets and, in a report, the plan and all findings about it. */
export const given = JSON.parse(document.getElementById("given").textContent);

export const offline = "plan" in given;

/** The address of a page or route. Each value is one segment: at`plans/${id}`. */
export const at = (parts, ...values) => given.root + String.raw(parts, ...values.map(encodeURIComponent));
