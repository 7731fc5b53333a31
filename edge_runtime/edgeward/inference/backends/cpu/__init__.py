"""The `cpu` backend, which runs a bundle's stages with kernels compiled for the local processor.

`backend` runs the stages in order. A sparse stage is one of `operators`. A dense stage is a `row_stage`:
`planner` compiles its steps to instructions, and `tiles` executes them with `matmul` and `elementwise`.
"""
