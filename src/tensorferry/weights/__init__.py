"""Weight sync, which is all in the client. docs/formats.md describes the keys and records.

`publishing` stores one rank's part, and `versions` lists, completes and frees versions. `layout`
has the records, and checks that the parts make a whole. `reading` finds an open version's bytes,
which `slices` cuts into what a host needs, and `distribution` brings there.
"""
