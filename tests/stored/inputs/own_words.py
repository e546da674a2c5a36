def overlap(context, ending):
    return len(set(context) & set(ending))
