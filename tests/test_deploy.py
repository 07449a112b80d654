import copy
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from networks import Joined, Tiny, ready
from support import ROOT, assert_near, assert_same, needs_torchscript, run_python, scripted

import torch_ext
from torch_ext._library import LIBRARY_PATH, native

X, OTHER = torch.randn(2, 3, 32, 32), torch.randn(3, 3, 45, 38)


@pytest.fixture(scope="module", params=["optimize", "quantize", "joined"])
def fast(request):
    torch.manual_seed(0)
    model = ready(Joined() if request.param == "joined" else Tiny())
    return torch_ext.quantize(model, [X]) if request.param == "quantize" else torch_ext.optimize(model, (X,))


@needs_torchscript
def test_torchscript_loads_in_a_new_process_on_another_target(fast, tmp_path):
    variants = {"script": torch.jit.script(fast), "trace": torch.jit.trace(fast, (X,))}
    variants["freeze"] = torch.jit.freeze(variants["script"])
    for name, variant in variants.items():
        torch.jit.save(variant, tmp_path / f"{name}.pt")
    torch.save((OTHER, fast(OTHER)), tmp_path / "sample")
    code = """
import torch, torch_ext
from torch_ext._library import native
x, expected = torch.load("sample")
for name in ("script", "trace", "freeze"):
    torch_ext.clear_cache()
    model = torch.jit.load(f"{name}.pt")
    for _ in range(3):
        torch.testing.assert_close(model(x), expected, rtol=1e-4, atol=1e-5)
    assert native.target() == "generic" and native.packed_bytes() > 0
"""
    run_python(code, cwd=tmp_path, TORCH_EXT_ISA="generic")


def test_copies_and_state_dicts(fast):
    for clone in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert_same(clone(OTHER), fast(OTHER))
        assert clone.report == fast.report
        clone.load_state_dict(
            {
                name: value if "qparams" in name or name == "_extra_state" else value * 0
                for name, value in fast.state_dict().items()
            }
        )
        assert not clone(OTHER).any()
        clone.load_state_dict(fast.state_dict())
        assert_same(clone(OTHER), fast(OTHER))


def exported(model):
    sizes = dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)
    return torch.export.export(model, (X,), dynamic_shapes={"x": sizes})


def test_export_saves_and_loads(fast, tmp_path):
    torch.export.save(exported(fast), tmp_path / "model.pt2")
    assert_same(torch.export.load(tmp_path / "model.pt2").module()(OTHER), fast(OTHER))


def test_aot_inductor(fast, tmp_path):
    package = torch._inductor.aoti_compile_and_package(exported(fast), package_path=str(tmp_path / "model.pt2"))
    assert_near(torch._inductor.aoti_load_package(package)(OTHER), fast(OTHER))


@pytest.mark.slow
def test_cpp_program_runs_a_saved_model_without_python(tmp_path):
    # LibTorch still loads TorchScript where Python no longer makes it.
    models = {
        ROOT / "tests/saved/float.torchscript.pt": torch.load(ROOT / "tests/saved/float.pickle.pt", weights_only=False)
    }
    fast = torch_ext.optimize(ready(Tiny()), (X,))
    for form in scripted(fast):
        form.save(tmp_path / "model.pt")
        models[tmp_path / "model.pt"] = fast
    cmake = shutil.which("cmake", path=Path(sys.executable).parent) or "cmake"
    subprocess.run(
        [cmake, "-S", ROOT / "examples/cpp", "-B", tmp_path, f"-DTORCH_DIR={Path(torch.__file__).parent}"], check=True
    )
    subprocess.run([cmake, "--build", tmp_path], check=True)
    for path, model in models.items():
        output = subprocess.check_output([tmp_path / "run_model", LIBRARY_PATH, path, "24"], text=True)
        assert_near(torch.tensor([[float(line) for line in output.split()]]), model(torch.ones(1, 3, 24, 24)), 1e-5)
    needed = subprocess.check_output(["readelf", "-d", LIBRARY_PATH, tmp_path / "run_model"], text=True)
    assert not [line for line in needed.splitlines() if "NEEDED" in line and "python" in line]


def test_another_torch_release_is_named_with_its_cure():
    error = run_python("import torch; torch.__version__ = '1.99.0'; import torch_ext", check=False).stderr
    assert "but torch 1.99 is installed" in error and "--no-build-isolation" in error


@pytest.mark.pretrained
@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_installs_and_runs_outside_the_checkout(source, tmp_path, monkeypatch):
    # A wheel reuses the checkout's objects. The others compile afresh, so they take one target.
    monkeypatch.setenv(
        "TORCH_EXT_TARGETS", os.environ.get("TORCH_EXT_TARGETS", "all") if source == "wheel" else "generic"
    )
    package = f"git+file://{ROOT}"
    if source != "git":
        subprocess.run(
            [sys.executable, "-m", "build", "--no-isolation", f"--{source}", "-o", tmp_path / "dist", ROOT],
            check=True,
            cwd=tmp_path,
        )
        (package,) = (tmp_path / "dist").iterdir()
    options = ["--no-build-isolation", "--no-deps", "--no-cache-dir", "--target", tmp_path / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, package], check=True)
    code = """
import torch, torch_ext
model, x = torch.nn.Conv2d(3, 4, 3).eval(), torch.randn(1, 3, 8, 8)
torch.testing.assert_close(torch_ext.optimize(model, (x,))(x), model(x))
print(torch_ext._library.LIBRARY_PATH.parent.parent.name, *torch_ext._library.native.targets())
"""
    output = run_python(code, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site")).stdout
    assert output.split() == ["site", *(native.targets() if source == "wheel" else ["generic"])]
    for example in ("classify", "chat") if source != "sdist" else ():
        shutil.copy(ROOT / "examples" / f"{example}.py", tmp_path)
        code = f"import runpy; runpy.run_path('{example}.py', run_name='__main__')"
        assert "torch_ext" in run_python(code, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site")).stdout


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++")
def test_a_clang_build_loads_no_second_openmp_runtime(tmp_path):
    settings = {"CXX": "clang++", "TORCH_EXT_TARGETS": "generic", "TORCH_EXT_BUILD_DIR": "build/clang"}
    command = [sys.executable, "setup.py", "--quiet", "build", "--build-lib", tmp_path]
    subprocess.run(command, cwd=ROOT, env=os.environ | settings, check=True)
    code = r"""
import re, torch, torch_ext
torch.set_num_threads(2)
runtimes = set(re.findall(r"\S*/lib[gi]?omp\S*", open("/proc/self/maps").read()))
print(torch_ext._library.native.targets(), len(runtimes), torch_ext._library.native.threads_that_run())
"""
    assert run_python(code, cwd=tmp_path, PYTHONPATH=str(tmp_path)).stdout.split() == ["['generic']", "1", "2"]
