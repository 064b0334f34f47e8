"""The arms' colours, in figures and in MLflow alike."""

import colorsys

from keras_optim.studies.plan.design import Design

#: After Okabe and Ito's, which stay apart under colour blindness. All show on light and on dark.
PALETTE = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#8C8C8C", "#D55E00", "#56B4E9", "#8E5BD0")


def of(design: Design, arm: str) -> str:
    number = design.arms[arm].colour
    if (number := list(design.arms).index(arm) if number is None else number) < len(PALETTE):
        return PALETTE[number]
    # Steps of the golden ratio never return to a hue.
    parts = colorsys.hls_to_rgb((0.27 + 0.618 * number) % 1, 0.38 + 0.12 * (number % 3), 0.7)
    return "#" + bytes(round(255 * part) for part in parts).hex().upper()
