// The pages work without this script. It adds keyboard shortcuts and renews the case's lease.
let isSubmitted = false;
addEventListener("pageshow", () => { isSubmitted = false; });
addEventListener("submit", () => { isSubmitted = true; });

addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("input:not([type=number])");
  // Auto-repeat of a key must not answer the following cases.
  if (isTyping || isSubmitted || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  const key = CSS.escape(event.key.toLowerCase());
  const button = document.querySelector(`[aria-keyshortcuts="${key}"]`);
  if (button) {
    event.preventDefault();
    button.click();
  }
});

const verdictForm = document.getElementById("verdict");
if (verdictForm) {
  const body = new URLSearchParams({ case: verdictForm.elements.case.value });
  const renewLease = () => document.hidden || fetch("/review/hold", { method: "POST", body }).catch(() => {});
  renewLease();
  setInterval(renewLease, 60_000);
}
