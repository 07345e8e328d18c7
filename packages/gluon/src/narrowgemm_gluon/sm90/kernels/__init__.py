"""The two kernels, `decode` and `prefill`, and the parts that they share.

Both compute [rows, columns] = A @ B.T, where A and B are wgmma's operands. Only A can come from registers, so A is
the weight and the columns are tokens, unless two 8-bit operands are `swapped`.

A record's field that does not apply holds `()`, because a device function cannot return None. On Triton
3.6, adding two tuples strips the field names of any records in them.
"""
