"""`python -m benchmarks.chart` draws the plot of docs/performance.md from that page's tables."""

from matplotlib.figure import Figure

from benchmarks import page

PANELS = {
    "PyTorch, GPU": ("gpu torch gpu", "ours ÷ peer"),
    "PyTorch, CPU": ("large torch cpu", "÷ fastest peer"),
    "JAX, CPU": ("large jax cpu", "÷ fastest peer"),
    "TensorFlow, CPU": ("large tensorflow cpu", "÷ fastest peer"),
}


def main():
    figure = Figure((13, 5), layout="constrained")
    for axes, (title, (label, column)) in zip(figure.subplots(1, 4), PANELS.items(), strict=True):
        named = {
            next(iter(row.values())).replace("`", ""): row[column] for row in page.table(label)
        }
        ratios = {k: float(v) for k, v in named.items() if v and not k.startswith(("those", "geo"))}
        axes.barh(list(ratios), ratios.values(), color="#0072B2")
        axes.axvline(1, color="0.2", linewidth=1)
        axes.set(title=title, xlim=(0, max(1.2, 1.05 * max(ratios.values()))))
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("Our time for a large step, divided by the fastest peer's. Shorter is faster.")
    figure.savefig(page.PAGE.parent / "figures/speed.png", dpi=100)


if __name__ == "__main__":
    main()
