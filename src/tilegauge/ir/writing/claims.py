"""Lets each core compute the same share of every dispatch, so that it finds the last layer's rows in its own cache.

IREE gives the next workgroup to whichever thread asks, and after a barrier that tends to swap the threads' shares. So
a workgroup sets IREE's number aside. The numbers are cut into a share for each thread, with a counter in a tensor of
zeros. A workgroup claims the next number of its core's share, or of the next share that has any left.
"""

from string import Template

_OWN_NUMBER = "%workgroup = stream.dispatch.workgroup.id[0] : index"
# Linux keeps an x86 core's number in the limit of a segment. Elsewhere the instruction leaves its register alone, which
# serves too. A dispatch that a benchmark repeats finds nothing left to claim, and goes by IREE's numbers.
_CLAIMED_NUMBER = Template("""%own = stream.dispatch.workgroup.id[0] : index
%total = stream.dispatch.workgroup.count[0] : index
%zero = arith.constant 0 : index
%one = arith.constant 1 : index
%step = arith.constant 1 : i32
%shares = arith.constant $shares : index
%counters = stream.binding.subspan %claims[%zero] : !stream.binding -> memref<${shares}xi32>
%limit = llvm.inline_asm has_side_effects "movl $$$$123, $$0; lsl $$0, $$0; andl $$$$4095, $$0", "=r,~{cc}" : () -> i32
%core = arith.index_castui %limit : i32 to index
%claimed:2 = scf.while (%tries = %zero) : (index) -> (index, index) {
  %place = arith.addi %core, %tries : index
  %share = arith.remui %place, %shares : index
  %before = arith.muli %share, %total : index
  %through = arith.addi %before, %total : index
  %first = arith.divui %before, %shares : index
  %end = arith.divui %through, %shares : index
  %counter = memref.atomic_rmw addi %step, %counters[%share] : (i32, memref<${shares}xi32>) -> i32
  %taken = arith.index_castui %counter : i32 to index
  %number = arith.addi %first, %taken : index
  %is_used_up = arith.cmpi uge, %number, %end : index
  %tried = arith.addi %tries, %one : index
  %has_more = arith.cmpi ult, %tried, %shares : index
  %goes_on = arith.andi %is_used_up, %has_more : i1
  %chosen = arith.select %is_used_up, %own, %number : index
  scf.condition(%goes_on) %tried, %chosen : index, index
} do {
^bb0(%next: index, %unused: index):
  scf.yield %next : index
}
%workgroup = arith.addi %claimed#1, %zero : index""")


def workgroup_number(shares: int) -> list[str]:
    """Returns the lines that define `%workgroup`. With `shares`, they take the counters from the binding `%claims`."""
    return _CLAIMED_NUMBER.substitute(shares=shares).splitlines() if shares else [_OWN_NUMBER]
