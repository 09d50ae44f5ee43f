// The Gantt player. The bars are painted once into an off-screen canvas, and a frame copies the
// part before the playhead, so playing costs the same for any number of bars.
// Labels and tooltips come from users' data: they go through textContent and fillText only.
// This is a plain script: the widget calls `mount`, and a saved page calls `mountEmbedded`.

const LEFT = 92, RIGHT = 10, TITLE_GAP = 10, ROW = 20, AXIS = 24;
const SPEEDS = [0.001, 0.01, 0.03, 0.1, 0.25, 0.5, 1, 2, 5, 10, 30, 100, 1000, 10000, 100000];
const MAX_ZOOM = 12; // doublings
const ALWAYS_VISIBLE = ["slow sample", "started early"];

const STYLE = `
.dlviz { position: relative; width: 100%; font: 13px var(--jp-ui-font-family, sans-serif);
  color: var(--jp-ui-font-color1, CanvasText); }
.dlviz-chart { position: relative; }
.dlviz-title { position: absolute; left: 0; right: 0; line-height: 16px; overflow-wrap: anywhere; }
.dlviz-title b:not(:empty) { margin-right: 8px; }
.dlviz canvas { display: block; width: 100%; touch-action: pan-y; }
.dlviz-row { display: flex; flex-wrap: wrap; gap: 4px 12px; align-items: center; margin: 4px 0; }
.dlviz-row label { display: flex; gap: 4px; align-items: center; }
.dlviz-row i { display: inline-block; width: 10px; height: 10px; margin-right: 4px; }
.dlviz button, .dlviz select { font: inherit; color: inherit; padding: 2px 8px; border-radius: 3px;
  background: var(--jp-layout-color2, ButtonFace); border: 1px solid var(--jp-border-color1, #999); }
.dlviz-play { width: 64px; cursor: pointer; }
.dlviz-scrub { flex: 1; min-width: 120px; }
.dlviz-zoom { width: 90px; }
.dlviz-time { min-width: 56px; font-variant-numeric: tabular-nums; }
.dlviz-tip { position: absolute; z-index: 9; pointer-events: none; white-space: pre-wrap;
  overflow-wrap: anywhere; width: max-content; max-width: 45%; padding: 4px 8px; border-radius: 3px;
  background: var(--jp-layout-color1, Canvas); border: 1px solid var(--jp-border-color1, #999); }`;

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function span(seconds) {
  if (seconds >= 1) return `${seconds.toFixed(2)} s`;
  return seconds >= 1e-3 ? `${+(seconds * 1e3).toPrecision(3)} ms` : `${Math.round(seconds * 1e6)} µs`;
}

// Where things are, and how they are painted. `from` and `to` are the seconds in view.
class Chart {
  constructor({ runs, kinds }) {
    Object.assign(this, { runs, kinds, end: Math.max(1e-6, ...runs.map((run) => run.end)) });
    Object.assign(this, { from: 0, to: this.end, width: 0 });
    this.layer = document.createElement("canvas");
  }

  // Put each run's rows under its title, whose height depends on how it wraps at this width.
  layout(width, titles) {
    const workerRows = this.runs.length > 4 ? 3 : 12; // more workers share the height of this many
    let y = 0;
    for (const [at, run] of this.runs.entries()) {
      titles[at].style.top = `${y + TITLE_GAP - 2}px`;
      y += titles[at].offsetHeight + TITLE_GAP;
      run.bands = run.rows.map((_, row) => {
        const height = row < run.loop ? ROW * Math.min(1, workerRows / run.loop) : ROW;
        return { top: (y += height) - height, height };
      });
    }
    Object.assign(this, { height: y + AXIS, width, painted: false });
  }

  x(time) {
    return LEFT + ((time - this.from) / (this.to - this.from)) * (this.width - LEFT - RIGHT);
  }

  time(x) {
    return this.from + ((x - LEFT) / (this.width - LEFT - RIGHT)) * (this.to - this.from);
  }

  view(from, length) {
    this.from = Math.max(0, Math.min(from, this.end - length));
    this.to = this.from + length;
    this.painted = false;
  }

  blank(canvas) {
    const scale = window.devicePixelRatio || 1;
    const [width, height] = [Math.round(this.width * scale), Math.round(this.height * scale)];
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    const pen = canvas.getContext("2d");
    pen.setTransform(scale, 0, 0, scale, 0, 0);
    pen.clearRect(0, 0, this.width, this.height);
    pen.textBaseline = "middle";
    return pen;
  }

  paintBars() {
    const pen = this.blank(this.layer);
    for (const run of this.runs) {
      for (const [row, kind, start, end, fill] of run.bars) {
        if (end < this.from || start > this.to) continue;
        const [name, colour] = this.kinds[kind], { top, height } = run.bands[row];
        let left = Math.max(this.x(start), -9), right = Math.min(this.x(end), this.width);
        if (fill < 1) [left, right] = [Math.round(left), Math.round(right)];
        else if (right - left > 4 && name !== "waited for") right -= 0.7;
        else if (ALWAYS_VISIBLE.includes(name)) right = Math.max(right, left + 1);
        pen.fillStyle = colour;
        // Merged waits hang from the top of the row, or the merged steps would cover them.
        const above = name === "loop waiting" ? 0.1 : 0.9 - 0.8 * fill;
        pen.fillRect(left, top + height * above, right - left, height * 0.8 * fill);
        if (name === "started early" && right - left > 8) {
          pen.fillStyle = "black";
          pen.fill(new Path2D(`M${left} ${top + height / 2 - 3.5}l6 3.5l-6 3.5z`));
        }
      }
      this.paintLinks(pen, run);
    }
    this.painted = true;
  }

  paintLinks(pen, run) {
    const taken = [], y = run.bands[run.loop].top + ROW / 2;
    Object.assign(pen, { font: "10px sans-serif", textAlign: "center" });
    for (const [row, start, end, name] of run.links) {
      const left = Math.max(this.x(start), LEFT), right = Math.min(this.x(end), this.width - RIGHT);
      if (right - left < name.length * 6 + 2 || taken.some(([a, b]) => left < b && a < right)) continue;
      taken.push([left, right]);
      pen.fillStyle = "black";
      pen.fillText(name, (left + right) / 2, y + 1);
      pen.fillStyle = this.kinds.at(-1)[1];
      pen.fillRect(this.x(end) - 1, run.bands[row].top + 2, 1, y - run.bands[row].top);
    }
  }

  paint(canvas, now, ink) {
    if (!this.painted) this.paintBars();
    const pen = this.blank(canvas), head = Math.min(this.x(now), this.width - RIGHT);
    pen.save();
    pen.clip(new Path2D(`M${LEFT} 0H${Math.max(head, LEFT)}V${this.height}H${LEFT}z`));
    pen.drawImage(this.layer, 0, 0, this.width, this.height);
    pen.restore();
    pen.fillStyle = ink;
    for (const run of this.runs) this.paintLabels(pen, run, now, head);
    this.paintAxis(pen);
  }

  paintLabels(pen, run, now, head) {
    const top = run.bands[0].top, last = run.bands.at(-1);
    Object.assign(pen, { font: "11px sans-serif", textAlign: "right" });
    const areThin = run.bands[0].height < 12; // too thin for a label each
    if (areThin) pen.fillText(`${run.loop} workers`, LEFT - 8, (top + run.bands[run.loop].top) / 2);
    run.rows.forEach((name, row) => {
      if (row >= run.loop || !areThin) pen.fillText(name, LEFT - 8, run.bands[row].top + run.bands[row].height / 2);
    });
    if (now >= run.end || head < LEFT || now > this.to) return;
    pen.fillRect(head, top, 1, last.top + last.height - top);
    const link = run.links.find(([, start, end]) => start <= now && now < end);
    pen.textAlign = "left";
    if (link) pen.fillText(`waiting for ${link[3]}`, head + 6, run.bands[run.loop].top + ROW / 2);
  }

  paintAxis(pen) {
    const y = this.height - AXIS + 4, rough = ((this.to - this.from) * 110) / this.width;
    const power = Math.floor(Math.log10(rough));
    const gap = [1, 2, 5, 10].map((n) => n * 10 ** power).find((n) => n >= rough);
    Object.assign(pen, { font: "11px sans-serif", textAlign: "center" });
    pen.fillRect(LEFT, y, this.width - LEFT - RIGHT, 0.5);
    for (let tick = Math.ceil(this.from / gap); tick * gap <= this.to; tick++) {
      const x = this.x(tick * gap);
      pen.fillRect(x, y, 1, 4);
      pen.fillText(`${+(tick * gap).toFixed(Math.max(0, -power))} s`, Math.min(x, this.width - 18), y + 13);
    }
  }

  // The tooltip for a point: of the bar under it, or else of the nearest within two pixels.
  tip(x, y, now) {
    const time = this.time(x), slack = this.time(LEFT + 2) - this.from;
    if (x < LEFT || time > now + slack) return "";
    for (const run of this.runs) {
      const row = run.bands.findIndex(({ top, height }) => top <= y && y < top + height);
      const distance = ([, , start, end]) => Math.max(start - time, time - end, 0);
      const near = run.bars.filter((bar) => bar[0] === row && bar[1] < this.kinds.length - 1 && distance(bar) <= slack);
      if (!near.length) continue;
      const rank = (bar) => (bar[4] < 1 ? slack : distance(bar));
      const [, kind, start, end, fill, text] = near.reduce((a, b) => (rank(b) <= rank(a) ? b : a));
      const name = this.kinds[kind][0], [first, ...rest] = text.split("\n");
      if (fill < 1) return text || `${name}: too many to draw apart\n${Math.round(fill * 100)}% of this stretch`;
      const link = row === run.loop && run.links.find(([, a, b]) => a <= time && time <= b);
      const lines = [first, `${name}: ${span(end - start)}`, link && `for ${link[3]}`, ...rest];
      return lines.filter(Boolean).join("\n");
    }
    return "";
  }
}

function build(el) {
  const root = add(el, "div", { className: "dlviz tex2jax_ignore mathjax_ignore" });
  add(root, "style", { textContent: STYLE });
  const legend = add(root, "div", { className: "dlviz-row" });
  const area = add(root, "div", { className: "dlviz-chart" }), titles = add(area, "div");
  const canvas = add(area, "canvas", { role: "img" });
  const bar = add(root, "div", { className: "dlviz-row" });
  const slider = (name, max) => ({ type: "range", className: `dlviz-${name}`, ariaLabel: name, min: 0, max, step: "any", value: 0 });
  return {
    root, legend, area, titles, canvas,
    play: add(bar, "button", { className: "dlviz-play" }),
    scrub: add(bar, "input", slider("scrub", 1)),
    clock: add(bar, "span", { className: "dlviz-time" }),
    speed: add(add(bar, "label", { textContent: "speed" }), "select", { className: "dlviz-speed" }),
    zoom: add(add(bar, "label", { textContent: "zoom" }), "input", slider("zoom", MAX_ZOOM)),
    tip: add(root, "div", { className: "dlviz-tip", hidden: true }),
  };
}

// Show a scene, given as JSON, in `el`. `load` then replaces the scene, and `close` ends the player.
function mount(el, json, autoplay) {
  const { root, legend, area, titles, canvas, play, scrub, clock, speed, zoom, tip } = build(el);
  let chart, now, frame = null;
  // JupyterLab takes the arrow keys unless the focused element itself opts out.
  // It also moves the focus to the cell when a click selects that cell.
  for (const control of [play, scrub, speed, zoom]) {
    control.dataset.lmSuppressShortcuts = "true";
    control.addEventListener("click", () => control.focus());
    control.onkeydown = (event) => /^(Arrow|Home|End)/.test(event.key) && event.stopPropagation();
  }

  function paint() {
    const sizes = [root.clientWidth, ...Array.from(titles.children, (title) => title.offsetHeight)].join();
    if (chart.sizes !== sizes) {
      chart.sizes = sizes;
      chart.layout(root.clientWidth, titles.children);
      canvas.style.height = `${chart.height}px`;
    }
    if (chart.width > LEFT + RIGHT) chart.paint(canvas, now, getComputedStyle(root).color);
    play.textContent = frame === null ? "Play" : "Pause";
    scrub.value = now / chart.end;
    clock.textContent = span(now);
  }

  function seek(time) {
    now = Math.min(time, chart.end);
    const length = chart.to - chart.from;
    if (now < chart.from || now > chart.to) chart.view(now - length / 4, length);
    paint();
  }

  function pause() {
    cancelAnimationFrame(frame);
    frame = null;
  }

  function start() {
    let before = null;
    const tick = (time) => {
      const next = now + (Math.min(time - (before ?? time), 250) / 1000) * speed.value;
      before = time;
      frame = next < chart.end ? requestAnimationFrame(tick) : null;
      seek(next);
    };
    frame = requestAnimationFrame(tick);
    seek(now < chart.end ? now : 0);
  }

  function zoomAbout(time) {
    const length = chart.end / 2 ** zoom.value, share = (time - chart.from) / (chart.to - chart.from);
    chart.view(time - share * length, length);
    canvas.style.cursor = zoom.value > 0 ? "grab" : "";
    paint();
  }

  function load(json) {
    const scene = JSON.parse(json);
    pause();
    chart = new Chart(scene);
    [now, zoom.value] = [chart.end, 0];
    resized.disconnect();
    resized.observe(legend); // as wide as the chart, whose own height changes when it is laid out
    titles.replaceChildren();
    for (const run of chart.runs) {
      const title = add(titles, "div", { className: "dlviz-title" });
      add(title, "b", { textContent: run.title });
      title.append(" ", run.headline);
      resized.observe(title);
    }
    canvas.ariaLabel = chart.runs.map((run) => `${run.title} ${run.headline}`).join("; ");
    const ideal = chart.end / scene.playSeconds, off = (n) => Math.abs(Math.log(n / ideal));
    const best = SPEEDS.reduce((a, b) => (off(b) < off(a) ? b : a));
    speed.replaceChildren(...SPEEDS.filter((n) => off(n) < 5 || n === 1 || n === best).map((n) => new Option(`${n}×`, n, false, n === best)));
    legend.replaceChildren();
    chart.kinds.forEach(([name, colour], kind) => {
      if (!chart.runs.some((run) => run.bars.some((bar) => bar[1] === kind))) return;
      const key = add(legend, "span");
      add(key, "i").style.background = colour;
      key.append(name);
    });
    paint();
  }

  play.onclick = () => (frame === null ? start() : (pause(), paint()));
  scrub.oninput = () => (pause(), seek(scrub.value * chart.end));
  zoom.oninput = () => zoomAbout(chart.from < now && now < chart.to ? now : (chart.from + chart.to) / 2);
  canvas.onwheel = (event) => {
    if (!event.ctrlKey && !event.metaKey) return; // a plain wheel scrolls the notebook
    event.preventDefault();
    zoom.value = +zoom.value - event.deltaY / 200;
    zoomAbout(chart.time(event.offsetX));
  };
  canvas.onpointerleave = (event) => (tip.hidden ||= event.pointerType !== "touch");
  canvas.onclick = showTip; // a finger cannot hover
  canvas.onpointermove = (event) => {
    if (event.buttons === 1) {
      chart.view(chart.time(LEFT - event.movementX), chart.to - chart.from);
      paint();
    }
    showTip(event);
  };

  function showTip(event) {
    tip.textContent = event.buttons ? "" : chart.tip(event.offsetX, event.offsetY, now);
    tip.hidden = !tip.textContent;
    const x = event.offsetX + (event.offsetX > chart.width / 2 ? -12 - tip.offsetWidth : 12);
    const y = Math.min(area.offsetTop + event.offsetY + 12, root.offsetHeight - tip.offsetHeight);
    Object.assign(tip.style, { left: `${x}px`, top: `${Math.max(y, 0)}px` });
  }

  const resized = new ResizeObserver(paint), themed = new MutationObserver(paint);
  load(json);
  themed.observe(document.body, { attributes: true });
  const scheme = matchMedia("(prefers-color-scheme: dark)");
  scheme.onchange = paint;
  // Play once, when the chart first comes into view.
  const seen = new IntersectionObserver(([entry]) => {
    if (!entry.isIntersecting) return;
    seen.disconnect();
    const reducedMotion = matchMedia("(prefers-reduced-motion: reduce)").matches;
    if (autoplay && !reducedMotion && frame === null && now === chart.end) start();
  });
  seen.observe(canvas);

  function close() {
    pause();
    scheme.onchange = null;
    for (const observer of [resized, themed, seen]) observer.disconnect();
  }

  return { load, close };
}

// Turn each element that `embed.chart` or `embed.output` wrote into a player, once.
function mountEmbedded() {
  for (const el of document.querySelectorAll("[data-dlviz-scene]")) {
    const json = el.dataset.dlvizScene;
    delete el.dataset.dlvizScene;
    el.replaceChildren();
    mount(el, json, true);
  }
  document.querySelectorAll("[data-dlviz-packed]").forEach(async (el) => {
    const bytes = Uint8Array.from(atob(el.dataset.dlvizPacked), (letter) => letter.charCodeAt(0));
    delete el.dataset.dlvizPacked;
    const json = await new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"))).text();
    el.replaceChildren();
    mount(el, json, true);
  });
}
