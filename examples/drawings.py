"""Questions about drawn shapes, for examples/images.yaml. A record's images may be Pillow's, as here, or paths."""

import random

from PIL import Image, ImageDraw

COLOURS, SHAPES = ("red", "green", "blue", "yellow"), ("square", "circle", "triangle")


def drawing(colour, shape, size, generator):
    image = Image.new("RGB", size)
    side = generator.uniform(0.75, 0.95) * min(size)
    x, y = (generator.uniform(0, each - side) for each in size)
    draw, box = ImageDraw.Draw(image), (x, y, x + side, y + side)
    if shape == "triangle":
        draw.polygon([(x + side / 2, y), (x, y + side), (x + side, y + side)], colour)
    else:
        (draw.rectangle if shape == "square" else draw.ellipse)(box, colour)
    return image


def records(count=240, seed=0):
    generator, found = random.Random(seed), []
    for _ in range(count):
        colour, shape = generator.choice(COLOURS), generator.choice(SHAPES)
        question = {"role": "user", "content": "<image>What?"}
        answer = {"role": "assistant", "content": f"{colour} {shape}"}
        found.append({"messages": [question, answer], "images": [drawing(colour, shape, (64, 64), generator)]})
    return found
