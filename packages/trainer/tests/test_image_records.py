"""From records with images to microbatches, against the model's processor."""

import base64
import io
import json
import os
from dataclasses import replace
from functools import partialmethod
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers
from PIL import Image, ImageOps

from examples import drawings
from packages.trainer.tests.image_samples import IDS, save_model
from stageloom.core import UsageError
from stageloom.trainer import load_config
from stageloom.trainer._data.batching import Batching, Size
from stageloom.trainer._data.config import DataConfig
from stageloom.trainer._data.images import decoding
from stageloom.trainer._data.records.record import BadRecordError
from stageloom.trainer._train import parts

HOST = torch.device("cpu")
WIDE, TALL = (Image.fromarray(np.random.RandomState(0).randint(0, 256, s, np.uint8)) for s in ((9, 30, 3), (26, 8, 3)))


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def chat(question, answer="Yes."):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), "idefics3", weights=False)


@pytest.fixture
def prepare(model, tmp_path):
    WIDE.save(tmp_path / "wide.png"), TALL.save(tmp_path / "tall.png")

    def read(records, *settings):
        path = tmp_path / "records.jsonl"
        if records is not None:
            path.write_text("\n".join(map(json.dumps, records)))
        usual = f"model.name={model} data.path={path} data.cache_dir={tmp_path}/cache run.dir={tmp_path}/run"
        return parts.prepare_tokens(
            load_config(None, [*usual.split(), "objective.kind=sft", "evaluation.tokens=0", *settings])
        )

    return read


def test_every_form_gives_what_the_processor_does(prepare, model, tmp_path, monkeypatch):
    call = transformers.Idefics3Processor.__call__  # Gemma 4's pads unless it is told not to.
    monkeypatch.setattr(transformers.Idefics3Processor, "__call__", partialmethod(call, padding=True))
    text, image = {"type": "text", "text": "or"}, {"type": "image"}
    inline = f"data:image/png;base64,{base64.b64encode(encoded(TALL)).decode()}"
    names, written = ["wide.png", "tall.png"], chat("<image>or<image>")
    records = [
        {"messages": written, "images": names},
        {"messages": chat([image, text, image]), "images": [{"path": str(tmp_path / name)} for name in names]},
        {"messages": chat([image | {"index": 1}, text, image | {"index": 0}]), "images": names[::-1]},
        {"messages": chat([image | {"image": "wide.png"}, text, {"type": "image_url", "image_url": {"url": inline}}])},
        {"instruction": "<image>or<image>", "output": "Yes.", "images": json.dumps(names)},
    ]
    rows = [{"messages": written, "images": [{"bytes": encoded(each), "path": "gone.png"} for each in (WIDE, TALL)]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    own = transformers.Idefics3Processor.from_pretrained(model)
    conversation = chat([image, text, image], [{"type": "text", "text": "Yes."}])
    expected = own(text=own.apply_chat_template(conversation), images=[[WIDE, TALL]], return_tensors="pt")

    listed, columnar = prepare(records).train, prepare(None, f"data.path={tmp_path}/rows.parquet").train
    for found in [*(listed.microbatch([at], HOST) for at in range(5)), columnar.microbatch([0], HOST)]:
        assert torch.equal(found["input_ids"], expected["input_ids"][:, :-1])
        assert own.decode(found["labels"][found["labels"] >= 0]) == "Yes.</s>"
        for key in ("pixel_values", "pixel_attention_mask"):
            assert torch.equal(found[key], expected[key])

    for name in names:  # A rank without the first block reads no image.
        (tmp_path / name).unlink()
    unread = Batching(1, reads_pixels=False).build(listed, [0], HOST)
    assert unread["pixel_values"].is_meta and unread["pixel_values"].shape == expected["pixel_values"].shape
    assert torch.equal(unread["pixel_attention_mask"], expected["pixel_attention_mask"])


def test_photographs_are_read_as_a_viewer_shows_them():
    grey, exif = WIDE.convert("L"), Image.Exif()
    exif[0x0112] = 6
    clear = WIDE.convert("RGBA")
    clear.putalpha(0)
    white, palette = Image.new("RGB", WIDE.size, "white"), Image.new("P", WIDE.size)
    cases = [
        (encoded(WIDE.transpose(Image.Transpose.ROTATE_90), exif=exif), WIDE),
        (encoded(grey), grey),
        (encoded(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), grey),
        (encoded(WIDE.convert("CMYK"), "TIFF"), WIDE),
        (encoded(clear), white),
        (encoded(palette, transparency=0), white),
    ]
    exif[0x010F] = "A camera"
    odd = exif.tobytes().replace(b"\x01\x0f", b"\x01\x1a")  # Its resolution is now text.
    cases.append((encoded(WIDE.transpose(Image.Transpose.ROTATE_90), exif=odd), WIDE))
    for exif[0x0112], kind in product(range(10), ("JPEG", "TIFF")):
        cases.append((data := encoded(WIDE, kind, exif=exif), ImageOps.exif_transpose(Image.open(io.BytesIO(data)))))
    for data, expected in cases:
        assert np.array_equal(decoding.decoded(data, "it"), expected.convert("RGB"))


def test_a_bad_image_is_a_bad_record_with_its_line(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 10_000)
    (tmp_path / "short.jpg").write_bytes(encoded(WIDE.resize((90, 90)), "JPEG")[:-400])
    (tmp_path / "script.png").write_bytes(b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n")
    Image.new("1", (200, 200)).save(tmp_path / "large.png")
    Image.new("1", (1, 2000)).save(tmp_path / "line.png")
    os.mkfifo(tmp_path / "pipe.png")
    problems = {
        "gone.png": "is missing",
        "short.jpg": "is damaged",
        "script.png": "is none of JPEG",
        "large.png": "limit of 10,000 pixels",
        "line.png": "is 1 by 2000",
        "pipe.png": "is not a file",
        "https://images.invalid/cat.png": "nothing is fetched",
    }
    good = {"messages": chat("<image>"), "images": ["wide.png"]}
    cases = [(good | {"images": [name]}, problem) for name, problem in problems.items()]
    cases.append((good | {"images": ["wide.png"] * 2}, "2 images, and its messages have places for 1"))
    cases.append((good | {"images": []}, "0 images, and its messages have places for 1"))
    cases.append((good | {"videos": ["a.mp4"]}, "has videos"))
    cases.append(({"messages": chat("<image>What?"), "photo": "wide.png"}, "media:NAME"))
    data = prepare([*(record for record, _ in cases), good], "data.skip_bad_records=true")
    assert len(data.train) == 1
    task = replace(parts.build_objective(load_config(None, ["objective.kind=sft"])).task("sft"), images=data.images)
    encoder = data.images.encoder(DataConfig(image_folder=str(tmp_path)), task)
    for record, problem in cases:
        with pytest.raises(BadRecordError, match=problem):
            encoder.add_record(record)
    with pytest.raises(UsageError, match=r"line 2: .*is missing"):
        prepare([good, cases[0][0]])


def test_images_under_another_name_are_not_taken_for_text(prepare):
    records = [{"messages": chat("What?\n<image>"), "photo": "wide.png"}]
    with pytest.raises(UsageError, match=r"line 1: .*media:NAME"):
        prepare(records)
    assert prepare(None, "data.columns=media:photo").images and not prepare(None, "data.columns=media:none").images
    assert not prepare([{"messages": chat(each)} for each in ("Is <image> a tag?", "<image>a</image> fails")]).images


def test_a_changed_image_is_noticed(prepare, tmp_path):
    before = prepare([{"messages": chat("What?"), "image": "wide.png"}]).train
    os.utime(tmp_path / "wide.png", (0, 0))
    assert prepare(None).train.fingerprint == before.fingerprint
    WIDE.rotate(180).save(tmp_path / "wide.png")
    with pytest.raises(UsageError, match=r"wide\.png has changed"):
        before.microbatch([0], HOST)
    after = prepare(None).train
    assert after.fingerprint != before.fingerprint and "pixel_values" in after.microbatch([0], HOST)


def test_truncation_keeps_an_image_whole_and_with_its_answer(prepare):
    records = [{"messages": chat("<image>?") + chat("<image>!"), "images": ["wide.png", "tall.png"]}]
    whole = prepare(records).train.microbatch([0], HOST)
    features = (whole["input_ids"][0] == IDS["<image>"]).nonzero().flatten().tolist()
    data = prepare(records, f"data.sequence_length={features[-2]}")
    cut = data.train.microbatch([0], HOST)
    assert "1 truncated" in data.lines[1] and (cut["input_ids"] == IDS["<image>"]).sum() == len(features) / 2
    assert torch.equal(cut["pixel_values"], whole["pixel_values"][:, :3]) and cut["tokens"] == len("Yes.") + 1
    with pytest.raises(UsageError, match=r"1 dropped \(too long\)"):
        prepare(records, f"data.sequence_length={features[3]}")


def test_sources_with_and_without_images_mix(prepare, tmp_path):
    for name, image in (("a", []), ("b", ["tall.png"]), ("c", ["wide.png"])):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"messages": chat("What?"), "images": image}))
    mix = prepare(None, "data.path=", *(f"data.sources.{name}.path={tmp_path}/{name}.jsonl" for name in "abc")).train
    for example, name in enumerate("abc"):
        found, alone = mix.microbatch([example], HOST), prepare(None, f"data.path={tmp_path}/{name}.jsonl").train
        if name != "a":
            assert torch.equal(found["pixel_values"], alone.microbatch([0], HOST)["pixel_values"])
        assert ("pixel_values" in found) == (name != "a")


def test_the_examples_dataset_of_pillow_images_is_read(model, tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[3])
    settings = [f"model.name={model}", f"data.cache_dir={tmp_path}", f"run.dir={tmp_path}/run"]
    found = parts.prepare_tokens(load_config("examples/images.yaml", settings)).train.microbatch([0], HOST)
    own = transformers.AutoImageProcessor.from_pretrained(model, do_image_splitting=False)
    assert torch.equal(
        found["pixel_values"], own(drawings.records(1)[0]["images"], return_tensors="pt")["pixel_values"]
    )


def test_no_microbatch_has_more_pixels_than_were_planned_for():
    sizes = [Size(1, 9.0, 0)] + [Size(1, 1.0, 5)] * 5
    (groups,) = Batching(3, cap=100, pixel_cap=10).groups(len(sizes), sizes)
    assert max(sum(sizes[at].pixels for at in group) for group in groups) == 10
    assert sorted(at for group in groups for at in group) == list(range(6))
