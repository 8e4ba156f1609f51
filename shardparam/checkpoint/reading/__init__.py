"""From files to values.

A `Source` holds the files of one save, each a `CheckedFile`. Their headers list the pieces, which the `Catalog` joins
into whole tensors. A box of a tensor becomes `Read`s. `load` matches variables with tensors and runs their reads, and
`open_checkpoint` leaves the reads for later.
"""
