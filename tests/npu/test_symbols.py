"""The order in which libraries are searched for an aclnn function."""

import os
import shutil

from ..helpers import ROOT, run

PROGRAM = """
#include <iostream>
#include "npu/symbols.cpp"
int main() { std::cout << mindiesd::npu::library_of("aclnnProbe"); }
"""


def test_search_order(tmp_path):
    run("g++", "-std=c++20", f"-I{ROOT / 'csrc'}", "-xc++", "-", "-ldl", "-o", tmp_path / "find", input=PROGRAM)
    run("gcc", "-shared", "-xc", "-", "-o", tmp_path / "probe.so", input="void aclnnProbe(void) {}")
    in_order = [
        tmp_path / name
        for name in (
            "first/op_api/lib/libcust_opapi.so",
            "second/op_api/lib/libcust_opapi.so",
            "opp/vendors/zebra/op_api/lib/libcust_opapi.so",
            "opp/vendors/ant/op_api/lib/libcust_opapi.so",
            "home/lib64/libopapi_transformer.so",
            "path/libopapi.so",
            "path/libaclnn_math.so",
        )
    ]
    for library in in_order:
        library.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(tmp_path / "probe.so", library)
    (tmp_path / "opp/vendors/config.ini").write_text("# vendors\r\nload_priority=zebra, ant\r\n")
    environment = os.environ | {
        "ASCEND_CUSTOM_OPP_PATH": f"{tmp_path}/absent::{tmp_path}/first:{tmp_path}/second",
        "ASCEND_OPP_PATH": f"{tmp_path}/opp",
        "ASCEND_HOME_PATH": f"{tmp_path}/home",
        "LD_LIBRARY_PATH": f"{tmp_path}/path",
    }
    for library in in_order:
        assert run(tmp_path / "find", env=environment).stdout == str(library)
        library.unlink()
    assert run(tmp_path / "find", env=environment).stdout == ""
