"""The loader's knowledge of CPUs, held to that of the LLVM in IREE's compiler."""

import json
import platform
import re
import shutil
import subprocess
import sys

import pytest
from needs import require

from tilegauge.compiler.install import find_toolchain, try_flags
from tilegauge.core import cpu_features
from tilegauge.core.cpu_features import missing_features, usable_features

pytestmark = pytest.mark.fast

NEWEST = {
    "x86_64": "diamondrapids novalake znver6 bdver4 knl",
    "aarch64": "olympus c1-ultra apple-m4 neoverse-v3 ampere1b fujitsu-monaka",
    "riscv64": "spacemit-x60 sifive-p670 tt-ascalon-x",
}
# What every CPU of the architecture has, and what no model is compiled to: cryptography, the system, hints, promises.
UNUSED = {
    "x86_64": """64bit cmov cx8 fxsr mmx sse sse2 x87 adx aes avx512vp2intersect cldemote clflushopt clwb clzero
        cmpccxadd enqcmd fsgsbase hreset invpcid kl lwp movdir.* mwaitx pconfig pku prefetchi prfchw ptwrite raoint
        rdpid rdpru rdrnd rdseed rtm serialize sgx sha sha512 shstk sm3 sm4 tsxldtrk uintr usermsr vaes waitpkg
        wbnoinvd widekl xsave.*""",
    "aarch64": r"""v\d.*a fp-armv8 neon reserve-x18 aes altnzcv am brbe ccidx chk clrbhb crc ete fgt flagm fpac jsconv
        ls64 mec mpam mte pauth perfmon predres rand ras rcpc-immo rcpc3 rme sb sel2 sha2 sm4 spe.* ssbs sve-aes
        sve-sm4 tracev8.4 trbe vh wfxt""",
    "riscv64": r"""i b h s.* x.* za.* zb.c zcmop zi.* zk.* zmmul zvbc zvk[^b].* zvl32b zvl64b""",
}


def llvm_features(architecture, cpu):
    """Returns whether each feature that LLVM names is enabled."""
    flags = [f"--iree-llvmcpu-target-triple={architecture}-linux-gnu", f"--iree-llvmcpu-target-cpu={cpu}"]
    output = try_flags(find_toolchain(), ["--iree-hal-target-backends=llvm-cpu", *flags]).output
    return {name: sign == "+" for sign, name in re.findall(r'[",]([-+])([\w.-]+)', output)}


def enabled(architecture, cpu):
    return usable_features(architecture, [name for name, has in llvm_features(architecture, cpu).items() if has])


@pytest.mark.parametrize("architecture", NEWEST)
def test_every_feature_that_llvm_names_is_known_or_known_to_be_unused(architecture):
    cpus = NEWEST[architecture].split() + ["host"] * (architecture == platform.machine())
    named = {name for cpu in cpus for name in llvm_features(architecture, cpu)}
    unknown = named - set(usable_features(architecture, named))
    assert len(named) > 50
    assert sorted(name for name in unknown if not re.fullmatch("|".join(UNUSED[architecture].split()), name)) == []


def test_what_an_arm_release_implies_is_listed_too():
    assert {"mops", "i8mm", "sme2"} <= set(enabled("aarch64", "c1-ultra"))
    assert enabled("aarch64", "cortex-a76") == ["dotprod", "fullfp16", "lse", "rcpc", "rdm"]
    assert enabled("aarch64", "cortex-a72") == []


def test_this_cpu_has_and_lacks_just_what_llvm_finds():
    require(platform.machine() == "x86_64", "an x86 CPU")
    found = llvm_features("x86_64", "host")
    known = usable_features("x86_64", found)
    assert missing_features(known) == [name for name in known if not found[name]] != []


@pytest.mark.parametrize(
    ("cpu", "lacking"), [("Nehalem", ["avx2", "bmi2", "fma"]), ("Haswell", []), ("Haswell,-xsave", ["avx2", "fma"])]
)
def test_an_older_x86_cpu_is_told_apart(cpu, lacking):
    require(platform.machine() == "x86_64" and shutil.which("qemu-x86_64"), "qemu-user on x86")
    program = (
        "import json, runpy, sys; print(json.dumps(runpy.run_path(sys.argv[1])['missing_features'](sys.argv[2:])))"
    )
    command = ["qemu-x86_64", "-cpu", cpu, sys.executable, "-S", "-c", program, cpu_features.__file__]
    asked = ["sse4.2", "avx2", "bmi2", "fma", "avx10.2", "a-newer-one"]
    assert json.loads(subprocess.run([*command, *asked], capture_output=True, check=True).stdout) == [
        *lacking,
        "avx10.2",
    ]


def test_an_arm_cpu_is_read_from_the_auxiliary_vector(monkeypatch):
    monkeypatch.setattr(cpu_features, "this_architecture", lambda: "aarch64")
    monkeypatch.setattr(cpu_features, "_auxiliary_value", {16: 0x10119FFF, 26: 0}.get)  # a Cortex-A76's
    assert missing_features(enabled("aarch64", "cortex-a76")) == []
    assert {"mops", "sve2", "bf16"} <= set(missing_features(enabled("aarch64", "c1-ultra")))
