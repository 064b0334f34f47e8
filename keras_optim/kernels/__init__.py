"""An elementwise stage as compiled code, which reads and writes each number once a pass."""
