"""Lets each core compute the same share of every dispatch, so that it finds the last layer's rows in its own cache.

IREE gives the next workgroup to whichever thread asks, and after a barrier that tends to swap the threads' shares. So
a workgroup sets IREE's number aside. The numbers are cut into a share for each thread, with a counter in a tensor of
zeros. A workgroup claims the next number of its core's share, or of the next share that has any left.

A thread of IREE's takes several workgroups at once, so 24 would be 16 for one thread and 8 for the other. Where their
number is open, more are launched, up to as many for each thread, and the spare ones are spread evenly and do nothing.
"""

from string import Template

from tilegauge.ir.sizes import Size, least, most, round_up

RESERVED = 8  # workgroups that a thread of IREE's takes at once, if there are so many for each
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
""")
_OF_ALL = "%workgroup = arith.addi %claimed#1, %zero : index"
_OF_NEEDED = """%scaled = arith.muli %claimed#1, %needed : index
%workgroup = arith.divui %scaled, %total : index
%next_scaled = arith.addi %scaled, %needed : index
%next_workgroup = arith.divui %next_scaled, %total : index
%has_work = arith.cmpi ult, %workgroup, %next_workgroup : index"""


def launched_count(needed: Size, shares: int) -> Size:
    """Returns how many workgroups to launch for an open number that are needed."""
    at_once = RESERVED * shares
    return most(needed, round_up(needed, at_once) * least(needed // at_once, 1))


def workgroup_number(shares: int, has_spares: bool) -> list[str]:
    """Returns the lines that define `%workgroup`. With `shares`, they take the counters from the binding `%claims`.

    With `has_spares`, they also read the argument `%needed`, and define `%has_work`.
    """
    if not shares:
        return [_OWN_NUMBER]
    return (_CLAIMED_NUMBER.substitute(shares=shares) + (_OF_NEEDED if has_spares else _OF_ALL)).splitlines()
