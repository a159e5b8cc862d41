"""For each published model, the method that a specialist would use. None calls the solver.

They read a catalogue problem's constants, and have their own copies of its dynamics.
"""
