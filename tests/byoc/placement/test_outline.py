import re

from byoc.placement.outline import outline
from core_ir.text import parse, to_text
from core_ir.verify import verify
from support.passes import assert_computes_the_same, main

X = "%x: float32[2]"
W = "const @w: float32[2] = [1.0, 2.0]"


def test_a_region_takes_each_outside_value_once_and_returns_what_is_read_outside():
    nodes = """
    %a: float32[2] = Sub(@w, %x) on npu
    %b: float32[2] = Mul(%a, %x) on npu
    %c: float32[2] = Neg(%b) on npu
    %y: float32[2] = Clip(%c, _, float32(0.5)) on host
    """
    before = parse(main(X, nodes, "%y, %a, %a, %x, @w", W))
    after = outline(before)
    verify(after)
    assert_computes_the_same(before, after)
    expected = f"""{W}
    func main(%x: float32[2]) {{
      %a: float32[2], %c: float32[2] = call(%x, callee="npu_N") on npu
      %y: float32[2] = call(%c, callee="host_N") on host
      return %y, %a, %a, %x, @w
    }}
    func npu_N(%x: float32[2]) on npu {{
      %a: float32[2] = Sub(@w, %x)
      %b: float32[2] = Mul(%a, %x)
      %c: float32[2] = Neg(%b)
      return %a, %c
    }}
    func host_N(%c: float32[2]) on host {{
      %y: float32[2] = Clip(%c, _, float32(0.5))
      return %y
    }}
    """
    assert re.sub(r"_[0-9a-f]{12}", "_N", to_text(after)) == to_text(parse(expected))


def name_of_last(nodes):
    return outline(parse(main(X, nodes, header=W))).regions[-1].name


def test_a_name_follows_the_region_and_not_its_position():
    first = "%a: float32[2] = Neg(%x) on host\n"
    longer = "%b: float32[2] = Abs(%x) on gpu\n%a: float32[2] = Exp(%b) on host\n"
    last = "%y: float32[2] = Sub(%a, @w) on npu"
    assert name_of_last(first + last) == name_of_last(longer + last)
    others = ["Sub(@w, %a)", "Add(%a, @w)", "Elu(%a, alpha=1.0)", "Elu(%a, alpha=2.0)"]
    names = {name_of_last(first + last.replace("Sub(%a, @w)", other)) for other in others}
    assert len(names | {name_of_last(first + last)}) == len(others) + 1
