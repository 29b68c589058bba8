// Where the saved HTML file starts: it shows the report that it carries.

import { fill } from "./dom.js";
import { answer, comparisonHeading } from "./report.js";

const report = JSON.parse(document.getElementById("report").textContent);
fill(document.querySelector("main"), comparisonHeading(report.comparison), answer(report));
