// Base classes of the interactive plots. Each is an SVG as wide as its container, with a legend and a tooltip.
import { FOREGROUND } from "colours.js";
import { createElement, createLinkButton, createSvgElement, downloadFile } from "dom.js";

const FONT = { "font-family": "system-ui, sans-serif", "font-size": 12, fill: FOREGROUND };
const HIT_RADIUS = 14; // Maximum distance in pixels between the pointer and the point that it selects.
const measuringContext = document.createElement("canvas").getContext("2d");
measuringContext.font = `${FONT["font-size"]}px ${FONT["font-family"]}`;

export const measureTextWidth = (text) => measuringContext.measureText(text).width;

// Calls `draw` whenever the width of `container` changes.
export function redrawOnResize(container, draw) {
  let width = container.clientWidth;
  new ResizeObserver(() => {
    if (container.clientWidth && container.clientWidth !== width) requestAnimationFrame(draw);
    width = container.clientWidth;
  }).observe(container);
}

export class Drawing {
  // `title` is the accessible name and the name of the saved file. `legend` has [text, colour] pairs. The drawing area
  // starts at the y coordinate `this.top`, below the legend.
  constructor(container, title, legend) {
    this.width = container.clientWidth;
    this.svg = createSvgElement("svg", { width: this.width, role: "img", "aria-label": title, ...FONT });
    const tooltip = createElement("div", { className: "tip", hidden: true });
    const saveButton = createLinkButton("Save as SVG", () => {
      downloadFile(`${title}.svg`, new XMLSerializer().serializeToString(this.svg), "image/svg+xml");
    });
    saveButton.classList.add("save");
    container.replaceChildren(this.svg, tooltip, saveButton);
    this.top = this.#drawLegend(legend);
    this.#addPointerHandlers(tooltip);
  }

  // Returns the hit target at pixel (x, y), if any: its `tooltip` text and optional `onClick`. Plots override this.
  findTarget() {}

  addElement(tag, attributes, ...children) {
    return this.svg.appendChild(createSvgElement(tag, attributes, ...children));
  }

  addText(x, y, text, anchor = "start", attributes = {}) {
    return this.addElement("text", { x, y, dy: "0.35em", "text-anchor": anchor, ...attributes }, text);
  }

  addLine(x1, y1, x2, y2, attributes = {}) {
    return this.addElement("line", { x1, y1, x2, y2, stroke: FOREGROUND, ...attributes });
  }

  // `paths` has [colour, path data] pairs. Those of one colour are merged, to avoid creating thousands of elements.
  addPaths(paths, getAttributes) {
    const pathsByColour = new Map();
    for (const [colour, path] of paths) pathsByColour.set(colour, (pathsByColour.get(colour) ?? "") + path);
    for (const [colour, d] of pathsByColour) this.addElement("path", { d, ...getAttributes(colour) });
  }

  // Returns the y coordinate below the legend.
  #drawLegend(legend) {
    let [x, y] = [0, 22];
    for (const [text, colour] of legend) {
      const width = measureTextWidth(text) + 28;
      if (x && x + width > this.width) [x, y] = [0, y + 17];
      this.addElement("rect", { x, y: y - 5, width: 10, height: 10, rx: 2, fill: colour });
      this.addText(x + 14, y, text);
      x += width;
    }
    return y + 14;
  }

  #addPointerHandlers(tooltip) {
    const updateTooltip = (event) => {
      const { left, top } = this.svg.getBoundingClientRect();
      const [x, y] = [event.clientX - left, event.clientY - top];
      const target = this.findTarget(x, y);
      tooltip.hidden = !target;
      tooltip.textContent = target?.tooltip ?? "";
      tooltip.style.inset =
        x < this.width / 2 ? `${y + 12}px auto auto ${x + 12}px` : `${y + 12}px ${this.width - x + 12}px auto auto`;
      this.svg.classList.toggle("opens", Boolean(target?.onClick));
      return target;
    };
    this.svg.onpointermove = updateTooltip;
    this.svg.onclick = (event) => updateTooltip(event)?.onClick?.();
    this.svg.onmouseleave = () => (tooltip.hidden = true);
  }
}

// A drawing with two axes, whose scales come from scales.js. `toPixelX` and `toPixelY` convert data values to pixels.
export class Plot extends Drawing {
  #markers = [];
  #labelBoxes = [];

  constructor(container, { title, legend = [], xScale, yScale, xLabel, yLabel, height = 320 }) {
    super(container, title, legend);
    this.left = 30 + Math.max(0, ...yScale.ticks.map(({ text }) => measureTextWidth(text)));
    [this.right, this.bottom] = [this.width - 10, this.top + height];
    this.toPixelX = (value) => this.left + xScale.toFraction(value) * (this.right - this.left);
    this.toPixelY = (value) => this.bottom - yScale.toFraction(value) * height;
    const ticksBottom = this.bottom + this.#drawXTicks(xScale.ticks);
    for (const { value, text } of yScale.ticks) {
      const y = this.toPixelY(value);
      this.addLine(this.left, y, this.right, y, { stroke: "#eeeeee" });
      this.addText(this.left - 5, y, text, "end", { class: "tick-up" });
    }
    const axesPath = `M${this.left} ${this.top}V${this.bottom}H${this.right}`;
    this.addElement("path", { d: axesPath, stroke: FOREGROUND, fill: "none" });
    this.addText((this.left + this.right) / 2, ticksBottom + 12, xLabel, "middle");
    const fullYLabel = yLabel + (yScale.isLogarithmic ? " (log axis)" : "");
    this.addText(0, 0, fullYLabel, "middle", { transform: `translate(8 ${this.top + height / 2}) rotate(-90)` });
    this.svg.setAttribute("height", ticksBottom + 24);
  }

  // Each point has `x`, `y` and `colour`. `createTarget(point)` returns its hit target, as `findTarget` does.
  addPoints(points, createTarget) {
    const diameter = Math.min(Math.max(110 / Math.sqrt(points.length + 1), 4), 8);
    const [coloursByPixel, paths] = [new Map(), []];
    for (const point of points) {
      const [x, y] = [this.toPixelX(point.x), this.toPixelY(point.y)];
      if (!Number.isFinite(x + y)) continue;
      this.#markers.push({ x, y, point, createTarget });
      const pixel = Math.round(x / 1.5) * 4096 + Math.round(y / 1.5);
      // In a large plot, skip a point that coincides with one of the same colour.
      if (points.length > 2000 && coloursByPixel.get(pixel) === point.colour) continue;
      coloursByPixel.set(pixel, point.colour);
      paths.push([point.colour, `M${Math.round(10 * x) / 10} ${Math.round(10 * y) / 10}h0`]);
    }
    this.addPaths(paths, (stroke) => ({
      class: "dots",
      stroke,
      "stroke-width": diameter,
      "stroke-linecap": "round",
      opacity: 0.8,
    }));
  }

  // Labels `point` at the nearest offset that overlaps no other label. If all offsets overlap, the label is omitted.
  addLabel(point, text, target) {
    const [x, y, width] = [this.toPixelX(point.x), this.toPixelY(point.y), measureTextWidth(text)];
    const xOffsets = x > (this.left + this.right) / 2 ? [-8 - width, 8] : [8, -8 - width];
    const candidates = [0, -14, 14, -28, 28].flatMap((yOffset) =>
      xOffsets.map((xOffset) => ({ x: x + xOffset, y: y + yOffset, width, target })),
    );
    const areDisjoint = (a, b) => Math.abs(a.y - b.y) >= 13 || a.x > b.x + b.width + 3 || b.x > a.x + a.width + 3;
    const isInside = (box) =>
      box.x > this.left && box.x + width < this.width && box.y > this.top && box.y < this.bottom - 6;
    const label = candidates.find((box) => isInside(box) && this.#labelBoxes.every((other) => areDisjoint(box, other)));
    if (!label) return;
    this.#labelBoxes.push(label);
    this.addLine(x, y, label.x > x ? label.x - 1 : label.x + width + 1, label.y, { "stroke-width": 0.6 });
    this.addText(label.x, label.y, text, "start", {
      class: "name",
      stroke: "white",
      "stroke-width": 3,
      "paint-order": "stroke",
    });
  }

  // Prevents later labels from covering `point`.
  reservePoint(point) {
    this.#labelBoxes.push({ x: this.toPixelX(point.x) - 2, y: this.toPixelY(point.y), width: 4 });
  }

  findTarget(x, y) {
    const label = this.#labelBoxes.find(
      (box) => box.target && x >= box.x && x <= box.x + box.width && Math.abs(y - box.y) < 7,
    );
    if (label) return label.target;
    let [nearest, minSquaredDistance] = [null, HIT_RADIUS ** 2];
    for (const marker of this.#markers) {
      const squaredDistance = (marker.x - x) ** 2 + (marker.y - y) ** 2;
      if (squaredDistance < minSquaredDistance) [nearest, minSquaredDistance] = [marker, squaredDistance];
    }
    return nearest?.createTarget(nearest.point);
  }

  // Returns the height of the tick labels, which are rotated by 90 degrees if they would overlap.
  #drawXTicks(ticks) {
    const maxWidth = Math.max(0, ...ticks.map(({ text }) => measureTextWidth(text)));
    const isRotated = ticks.length > 1 && maxWidth + 4 > this.toPixelX(ticks[1].value) - this.toPixelX(ticks[0].value);
    for (const { value, text } of ticks) {
      const x = this.toPixelX(value);
      this.addLine(x, this.bottom, x, this.bottom + 4);
      if (isRotated) this.addText(0, 0, text, "end", { transform: `translate(${x} ${this.bottom + 7}) rotate(-90)` });
      else this.addText(x, this.bottom + 13, text, "middle", { class: "tick-across" });
    }
    return isRotated ? maxWidth + 10 : 20;
  }
}
