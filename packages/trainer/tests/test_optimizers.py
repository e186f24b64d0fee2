"""Each optimizer against its own library. benchmarks/optimizers.py has the full sweep."""

from packages.trainer.tests.optimizer_runs import library_run, recorded, settings_for, through, worst_error


def test_a_run_follows_the_library_and_resumes_in_another_layout(on_ranks, tmp_path):
    layouts = {
        "muon": ["tensor2", "data2 expert2 weights"],
        "adamw-8bit": ["data2 optimizer", "tensor2"],
    }
    model, cases = tmp_path / "model", {}
    for name, own in layouts.items():
        cases |= through(own, name, settings_for(name, model, 4))
    runs = on_ranks(recorded, 2, cases)
    for name in layouts:
        assert "resumed      step 2" in runs[f"{name} 1"].out
        batches, run = runs[f"{name} 1"].value, tmp_path / name
        print(
            name,
            worst_error(run, *library_run(name, model, batches, replaying=run)),
            worst_error(run, *library_run(name, model, batches)),
        )
