// Entry point: initialises the sections that this report has.
import { data } from "data.js";
import { initDifferences } from "differences.js";
import { addScrollHint } from "dom.js";
import { initFeatureTable } from "feature-table.js";
import { initSamples } from "samples.js";

initFeatureTable();
if (data.contrasts.length) initDifferences();
if (data.samples) initSamples();
document.querySelectorAll(".scrolls").forEach(addScrollHint);
document.body.ariaBusy = "false";
