"""The lists that users already have."""

from pathlib import Path

import pytest

import tilegauge
from tilegauge import Conv2d, Matmul, TilegaugeError
from tilegauge.frontends.lists.reader import read_list
from tilegauge.records.result import Result
from tilegauge.report.files import rendered

pytestmark = pytest.mark.fast


def read(text, encoding="utf-8"):
    Path("shapes été").write_bytes(text.encode(encoding))
    return read_list(Path("shapes été"), {})


def conv(**fields):
    return Conv2d(**{"batch": 2, "in_h": 14, "in_c": 8, "out_c": 16, "kernel_h": 3} | fields)


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("4x8:8x16", Matmul(m=4, k=8, n=16)),
        ('3x4x8:3x8x16_n"bert: q*12"  # attention', Matmul(batch=3, m=4, k=8, n=16, name="bert: q*12")),
        ('2x3x4x8:1x3x8x16:2x3x4x16n"mixed"', Matmul(batch=3, m=8, k=8, n=16, name="mixed")),
        ("1x4x8:5x8x16", Matmul(m=4, k=8, n=80)),
        ("--dt=u8:s8:f32 --wtag=ba 4x8:8x16", Matmul(m=4, k=8, n=16, dtype="i8", trans_b=1)),
        ("--dt=bf16\n--reset\n4x8:8x16", Matmul(m=4, k=8, n=16)),
        ("ic8ih14oc16kh3", conv()),
        (
            'mb1_ic8oc16_ih14oh14kh3sh1dh0ph1_iw20ow10kw1sw2dw0pw0_n"a"',
            conv(batch=1, in_w=20, pad_h=1, pad_w=0, kernel_w=1, stride_w=2, name="a"),
        ),
        ("g4mb2ic8ih14oc16oh14kh3dh1", conv(groups=4, dilation_h=2, pad_h=2)),
        ("ic8ih14oc16oh7kh3sh2ph0", conv(stride_h=2, pad_h=1)),
        ("ic8ih14oc16oh14kh2ph0", conv(in_h=15, kernel_h=2)),
        ("ic8iw14oc16kw3", conv(in_h=1, kernel_h=1, in_w=14, kernel_w=3)),
        ("--mb=5 --dir=BWD_D ic8ih9oc16kh3\n--dir=FWD_B ic8ih14oc16kh3", conv(batch=5, epilogue="bias")),
    ],
)
def test_benchdnn(line, problem):
    assert read(f"# shapes, from a model\n\n{line}\n") == read(f"{line}\r\n", "utf-16") == [problem]


def test_miopen():
    command = "-n 2 -c 8 -H 14 -W 12 -k 16 -y 3 -x 1 -p 1 -q 0 -u 2 -v 1 -l 1 -j 1 -m conv -g 2"
    log = f"""MIOpen(HIP): Info [get_device_name] Raw device name: gfx942, rev 1
MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver convfp16 {command} -F 1 -t 1
MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver convfp16 {command} -F 1 -t 1
MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver conv {command} -F 4 -t 1
convbfp16 --batchsize 2 --in_channels 8 -H 14 -W 14 -k 16 --in_layout NHWC --fil_layout NHWC
"""
    sizes = {"in_w": 12, "kernel_w": 1, "pad_h": 1, "pad_w": 0, "stride_h": 2, "stride_w": 1, "groups": 2}
    assert read(log) == [conv(**sizes, dtype="f16", layout="nchw"), conv(dtype="bf16")]


def test_dispatch_profilers_csv():
    header = "run,Provider,op_kind,Operation,bytes,flops,batch_count,m,n,k,lhs,rhs,result,Tile config,Runtime(ms)\n"
    rows = [f"a,IREE,batch_matmul,mine,1,1,3,4,16,8,f16t,f16n,f32t,{tile},0.1\n" for tile in ("64x64", "32x32")]
    rows.append("a,IREE,conv2d,conv2d_2x14x14x8_3x3x16_s2_p1_f32t_f32t_f32t,1,1,2,49,16,72,f32t,f32t,f32t,,\n")
    product, window = read(header + "".join(rows))
    assert product == Matmul(batch=3, m=4, n=16, k=8, trans_b=1, dtype="f16", result_dtype="f32", name="mine")
    assert window == conv(stride_h=2, pad_h=1, name=window.name)


def test_our_own_csv():
    problems = [Matmul(m=4, n=8, k=2, name="=SUM(A1)", epilogue="bias+relu"), conv(layout="nchw")]
    rows = [{"name": p.name, **p.fields(), "config": c, "status": "ok", "median_ns": 1} for p in problems for c in "ab"]
    assert read(rendered([("", Result("bench", {}, {}, rows, tags={"m": "a tag"}))], "csv")) == problems


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("4x8:8x16\n4x8:9x16\n", "line 2: 4x8 and 9x16 cannot be multiplied"),
        ("4x8:8x16\n2x4x8:3x8x16\n", "line 2: the batch sizes"),
        ("4x8:8x16\nhello\n", "line 2: 'hello' is neither"),
        ("--attr-post-ops=relu\n4x8:8x16\n", "line 2: --attr-post-ops=relu has no counterpart"),
        ("--deconv ic8ih4oc8oh11kh2sh2\n", "uneven padding"),
        ("ic8oc8ih4\n", "needs ih and kh"),
        ("conv -n 1 -c 3 -F 2\n", "lists no problems"),
        ("conv -n one\n", "line 1: column batch: 'one' is not a whole number"),
        ("conv -n 1 -z same\n", "line 1: --pad_mode"),
        ("op,m,n,k\nmatmull,1,2,3\n", "did you mean matmul"),
        ("m,n,k,dtype\n1,2,3,f23\n", "did you mean f32"),
    ],
)
def test_faults_name_their_line(text, message):
    with pytest.raises(TilegaugeError, match=message):
        read(text)


def test_rows_in_three_dimensions_and_transposed_ones():
    cube = tilegauge.Conv3d(in_h=6, in_c=8, out_c=4, kernel_h=3)
    up = tilegauge.Conv2d(in_h=4, in_c=8, out_c=4, kernel_h=3, stride_h=2, pad_h=1, output_pad_h=1, transposed=1)
    assert read("mb1ic8id6oc4kd3\n--deconv mb1ic8ih4oc4oh8kh3sh2ph1\n") == [cube, up]
    commands = [
        "conv -n 1 -c 8 -k 4 -! 6 -H 6 -W 6 --fil_d 3 -y 3 -x 3 --spatial_dim 3 --in_layout NDHWC",
        "conv -n 1 -c 8 -k 4 -H 4 -W 4 -y 3 -x 3 -u 2 -v 2 -p 1 -q 1 -Y 1 -X 1 -m trans -I NHWC",
    ]
    assert read("".join(f"MIOpenDriver {command}\n" for command in commands)) == [cube, up]
