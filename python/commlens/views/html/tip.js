// The few lines beside the pointer that describe what it points at.
const TIP_GAP = 14; // pixels, which clear the pointer's arrow

function showTip(pointer, [title, ...lines]) {
  const tip = $("#tip");
  tip.replaceChildren(html("b", {}, title), ...lines.map((line) => html("div", {}, line)));
  tip.hidden = false;
  // It goes below and to the right of the pointer, or on the other side where the window ends.
  const beside = (at, size, room) => Math.max(at + TIP_GAP + size <= room ? at + TIP_GAP : at - TIP_GAP - size, 0);
  const { clientWidth, clientHeight } = document.documentElement;
  tip.style.left = `${beside(pointer.clientX, tip.offsetWidth, clientWidth)}px`;
  tip.style.top = `${beside(pointer.clientY, tip.offsetHeight, clientHeight)}px`;
}

const hideTip = () => ($("#tip").hidden = true);

// A chart shows it again if the pointer is still on something. After a tap it stays until the next.
for (const name of ["pointermove", "pointerdown", "keydown", "scroll"]) addEventListener(name, hideTip, { capture: true });
document.documentElement.addEventListener("mouseleave", hideTip);
