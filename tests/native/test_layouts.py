"""native/ declares parts of ggml's internal interface. They must agree with the pinned source."""

import re
import tomllib

from native import compile as native
from warmlane_engine.backend.kernels import ggml, library

ROOT = native.NATIVE.parent
SOURCE = ROOT / f".tools/ggml-{library.PINNED_BINDING}"
LAYOUTS = native.NATIVE / "ggml/layouts.h"
STRUCTS = {
    "Tensor": "ggml_tensor",
    "CustomParams": "ggml_custom_op_params",
    "Graph": "ggml_cgraph",
    "BufferType": "ggml_backend_buffer_type",
    "Buffer": "ggml_backend_buffer",
    "CpuContext": "ggml_backend_cpu_context",
    "Backend": "ggml_backend",
    "Registry": "ggml_backend_reg",
    "Device": "ggml_backend_device",
}
CONSTANTS = {
    "FLAG_COMPUTE": "GGML_TENSOR_FLAG_COMPUTE",
    "GLU_SWIGLU": "GGML_GLU_OP_SWIGLU",
    "ROPE_NORMAL": "GGML_ROPE_TYPE_NORMAL",
    "ROPE_VISION": "GGML_ROPE_TYPE_VISION",
    "ALL_THREADS": "GGML_N_TASKS_MAX",
    "sizeof(Tensor)": "sizeof(ggml_tensor)",
    "sizeof(Graph)": "sizeof(ggml_cgraph)",
}


def body(path, opening):
    text = re.sub("//.*", "", path.read_text())
    return re.search(rf"{opening}\b[^;{{]*\{{(.*?)\}};", text, re.DOTALL)[1]


def fields(struct):
    text = body(LAYOUTS, f"struct {struct}")
    text = re.sub(r"\(\*(\w+)\)\(.*\)", r"\1", text)  # A pointer to a function.
    return [name for name in re.findall(r"(\w+)(?:\[\d+\])?[,;]", text) if "unused" not in name]


def checks():
    for ours, theirs in STRUCTS.items():
        for name in fields(ours):
            yield f"SAME({ours}, {theirs}, {name})"
    for enum, path in ("Op", LAYOUTS), ("Type", native.NATIVE / "kernels.h"):
        for name in re.findall(r"(\w+) =", body(path, f"enum class {enum}")):
            yield f"static_assert(int({enum}::{name}) == GGML_{enum.upper()}_{name});"
    for ours, theirs in CONSTANTS.items():
        yield f"static_assert({ours} == {theirs});"


def test_every_field_and_number_is_where_ggml_has_it(tmp_path):
    assert SOURCE.exists(), "run `make tools`"
    context = body(SOURCE / "src/ggml-cpu/ggml-cpu.cpp", "struct ggml_backend_cpu_context")
    lines = list(checks())
    assert len(lines) > 80
    (tmp_path / "check.cpp").write_text(f"""
#include "{LAYOUTS}"
#include "ggml-backend-impl.h"
#include "ggml-cpu.h"
#include "ggml-impl.h"
using namespace warmlane;
using namespace warmlane::ggml;
struct ggml_backend_cpu_context {{ {context} }};
#define SAME(Ours, Theirs, name) static_assert([]<typename T>(T* t) {{ \\
  if constexpr (requires {{ t->name; }}) \\
    return offsetof(T, name) == offsetof(Ours, name) && sizeof t->name == sizeof(Ours::name); \\
  else return offsetof(T, iface.name) == offsetof(Ours, name); }}((Theirs*)nullptr));
{chr(10).join(lines)}
""")
    includes = [f"-I{SOURCE / folder}" for folder in ("include", "src")]
    native.run(
        [*native.compiler(), "-std=c++20", "-fsyntax-only", *includes, tmp_path / "check.cpp"]
    )


def test_the_library_is_for_the_binding_that_is_pinned_and_installed():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert f"llama-cpp-python=={library.PINNED_BINDING}" in dependencies
    assert ggml.version()[0] == library.PINNED_GGML
