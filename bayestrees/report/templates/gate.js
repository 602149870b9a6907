const getElement = (id) => document.getElementById(id);

function updateSliderLabel(id, step) {
  if (!getElement(id)) return;
  getElement(`${id}-value`).textContent = step.label;
  getElement(id).setAttribute("aria-valuetext", step.label);
}

function updateConfusionTable(matrix) {
  matrix.forEach((counts, classIndex) => {
    const cells = getElement("confusion").tBodies[0].rows[classIndex].querySelectorAll("td");
    const classTotal = sliders.observed[classIndex];
    const routedCount = classTotal - counts.reduce((sum, count) => sum + count);
    [...counts, routedCount].forEach((count, column) => {
      cells[column].textContent = count.toLocaleString("en");
      cells[column].style.setProperty("--fraction", count / (classTotal || 1));
    });
  });
}

function updateGate(thresholdIndex, limitIndex) {
  const limit = sliders.limits[limitIndex], threshold = sliders.thresholds[thresholdIndex];
  updateSliderLabel("limit", limit);
  updateSliderLabel("threshold", threshold);
  for (const { name, automated, overall } of sliders.metrics) {
    getElement(`metric-${name}`).textContent = automated[thresholdIndex][limitIndex];
    getElement(`overall-${name}`).textContent = overall[thresholdIndex];
  }
  if (sliders.counts) updateConfusionTable(sliders.counts[thresholdIndex][limitIndex]);
  getElement("command").textContent = snippet.command + limit.flags + threshold.flags;
  getElement("python").textContent = `${snippet.python.slice(0, -1)}${limit.arguments}${threshold.arguments})`;
}

async function copyCode(button) {
  const code = getElement(button.dataset.copyTarget);
  getSelection().selectAllChildren(code);
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    button.textContent = "Selected"; // the Clipboard API requires a secure context
  }
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

const form = getElement("limit").form;
const resetGate = () => updateGate(sliders.defaults.threshold, sliders.defaults.limit);
form.addEventListener("input", () => updateGate(getElement("threshold")?.value ?? 0, getElement("limit").value));
form.addEventListener("reset", resetGate);
document.addEventListener("click", ({ target }) => target.dataset.copyTarget && copyCode(target));
resetGate();
