from horovod._not_covered import no_estimators

raise no_estimators(__name__)
