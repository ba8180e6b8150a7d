DEVIATIONS = ()
def deviations_for(op, backend): return []
