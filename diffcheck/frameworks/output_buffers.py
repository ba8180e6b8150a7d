from diffcheck.running.output_buffers import watching

__all__ = ["watching"]
