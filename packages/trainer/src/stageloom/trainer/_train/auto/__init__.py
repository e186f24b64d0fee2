"""What a config leaves to the machine: the dtype and the layout, settled before any rank starts."""
