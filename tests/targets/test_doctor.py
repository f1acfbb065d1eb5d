import json


def test_each_target_is_tried(cli, lavapipe, torq_python):
    outcome = cli("doctor --format json --python", torq_python)
    checks = {check["name"]: check for check in json.loads(outcome.out)["checks"]}
    working = ["cpu: run", "vulkan: run", "cuda: compile", "rocm: compile", "torq: run", "IREE runtime", "extra onnx"]
    assert outcome.status == 0 and all(checks[name]["ok"] for name in working)
    assert "llvmpipe" in checks["vulkan: run"]["detail"] and "simulator" in checks["torq: run"]["detail"]
    assert all(bool(check["cure"]) != check["ok"] for check in checks.values())


def test_each_gap_has_its_cure(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    (tmp_path / "file").touch()
    outcome = cli("doctor --iree-bin-dir . --cache-dir file/cache")
    assert outcome.status == 2 and "has no iree-compile" in outcome.out
    for cure in ("IREE_TARGET_BACKEND_CUDA=ON", "pip install torq-compiler", "cuda-nvcc-tools", "TILEGAUGE_CACHE_DIR"):
        assert cure in outcome.out
